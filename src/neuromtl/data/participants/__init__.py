"""The participants table: parsing its cells, querying its rows, and deriving tasks from its columns."""
