"""The code that runs on the GPU. The modules above allocate for it and launch it."""
