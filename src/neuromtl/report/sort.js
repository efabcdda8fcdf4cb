// Sorts a table by the column whose heading is clicked. Cells are only read as text, and rows are only moved.
const collator = new Intl.Collator("en", { numeric: true });
for (const table of document.querySelectorAll("table.sortable")) {
  const headings = [...table.tHead.rows[0].cells];
  const body = table.tBodies[0];
  headings.forEach((heading, column) => {
    const getText = (row) => row.cells[column].textContent;
    const getNumber = (row) => (column ? parseFloat(getText(row).replaceAll(",", "")) : NaN);
    heading.addEventListener("click", () => {
      const sign = heading.ariaSort === "ascending" ? -1 : 1;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.ariaSort = sign > 0 ? "ascending" : "descending";
      const compareRows = (a, b) =>
        (getText(a) === "-") - (getText(b) === "-") ||
        sign * (getNumber(a) - getNumber(b) || collator.compare(getText(a), getText(b)));
      body.append(...[...body.rows].sort(compareRows));
    });
  });
}
