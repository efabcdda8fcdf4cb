"""Discovery of scan files: matching them to subjects, selecting runs, and choosing the format that reads them."""
