"""Run the tests' libraries for AVX-512, VNNI and AMX on any x86-64 CPU, in Linux on Bochs's Sapphire Rapids."""
