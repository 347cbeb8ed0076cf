"""llama.cpp with random weights, for timing. It must be compiled for this CPU, as prebuilt ones may not be:

pip install --no-binary llama-cpp-python llama-cpp-python==0.3.38 gguf
"""
