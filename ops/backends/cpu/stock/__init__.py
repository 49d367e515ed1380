"""Functions that stock TVM lowers, as steps of a program. They use its pool and its memory, and no runtime of TVM's."""
