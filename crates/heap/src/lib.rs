//! From a reference graph to grouped, named paths and their sizes.
