"""Makes a GGUF file with llama.cpp's own programs, and checks it in its server. `formats/gguf.py` has the steps."""
