"""The C++ building blocks of every native step, and the code that compiles them."""
