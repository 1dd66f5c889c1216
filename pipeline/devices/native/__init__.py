"""The C++ that every native step is made of, and the building of it."""
