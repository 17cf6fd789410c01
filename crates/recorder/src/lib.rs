//! Inside the watched program: allocation hooks, stacks and the heap census.
