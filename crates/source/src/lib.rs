//! Python source: static rules, storing lines and patches.
