// The experts for CPUs that multiply pairs of bf16 numbers in one instruction (AVX512-BF16).
#define MOE_BF16_PAIRS
#include "experts.cpp"
