//! From findings to the terminal, JSON, Markdown and HTML.
