"""Where bytes come from: files, archives, URLs and the Hub."""
