// Vectors of floats through the compiler's vector extensions, and loads and stores in any dtype.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#define INLINE inline __attribute__((always_inline))

using i64 = int64_t;

// A product keeps kStripRows x kTileVectors accumulators, sized to fill the register file. A panel
// is wider, so that each task writes whole cache lines, which no other thread touches.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileVectors = 4;
#elif defined(__AVX__)
constexpr int kLanes = 8, kTileVectors = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileVectors = 4;
#else
constexpr int kLanes = 4, kTileVectors = 2;
#endif

// One thread's share of the L2 cache, which build.py gives the experts. Rows are read once for each
// panel, so a wider one, where it fits, halves what comes from the slower caches.
#if !defined(MOE_L2_KIB)
#define MOE_L2_KIB 256
#endif
constexpr i64 kL2Bytes = MOE_L2_KIB * 1024;
constexpr int kPanelVectors = (kL2Bytes >= 1 << 19 ? 128 : 64) / kLanes;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE Vec splat(float x) { return x - Vec{}; }

INLINE Bits lane_numbers() {
  Bits numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

INLINE float sum_lanes(Vec v) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += v[lane];
  return sum;
}

INLINE float max_lane(Vec v) {
  float highest = v[0];
  for (int lane = 1; lane < kLanes; ++lane) highest = std::max<float>(highest, v[lane]);
  return highest;
}

// Lane l of the upper (Half = 0) or the lower row, after the two have swapped blocks of Size.
template <int Size, int Half>
constexpr int after_swap(int lane) {
  return lane & Size ? kLanes + lane - (1 - Half) * Size : lane + Half * Size;
}

template <int Size, int Half, size_t... Lane>
INLINE Vec swap_blocks(Vec upper, Vec lower, std::index_sequence<Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(upper, lower, after_swap<Size, Half>(Lane)...);
#else
  return __builtin_shuffle(upper, lower, Ints{after_swap<Size, Half>(Lane)...});
#endif
}

// By swapping ever smaller blocks across the diagonal, which few shuffles must cross lanes for.
template <int Size = kLanes / 2>
INLINE void transpose(Vec (&square)[kLanes]) {
  constexpr auto lanes = std::make_index_sequence<kLanes>{};
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & Size) continue;
    const Vec upper = square[i], lower = square[i + Size];
    square[i] = swap_blocks<Size, 0>(upper, lower, lanes);
    square[i + Size] = swap_blocks<Size, 1>(upper, lower, lanes);
  }
  if constexpr (Size > 1) transpose<Size / 2>(square);
}

enum Dtype : i64 { kFloat32, kBFloat16, kFloat16 };

INLINE Vec widen(Halves halves, Dtype dtype) {
  const Bits bits = __builtin_convertvector(halves, Bits);
  if (dtype == kBFloat16) return (Vec)(bits << 16);
  const Bits magnitude = bits & 0x7FFF;
  const Bits normal = (magnitude << 13) + (112u << 23);
  const Bits subnormal = (Bits)(__builtin_convertvector((Ints)magnitude, Vec) * 0x1p-24f);
  const Bits finite = magnitude < 0x0400 ? subnormal : normal;
  return (Vec)((magnitude >= 0x7C00 ? normal | 0x7F800000 : finite) | (bits & 0x8000) << 16);
}

// Rounds to the nearest, ties to even.
INLINE Halves narrow(Vec v, Dtype dtype) {
  const Bits bits = (Bits)v, magnitude = bits & 0x7FFFFFFF;
  Bits result;
  if (dtype == kBFloat16) {
    result = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  } else {
    const Bits normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    // The last bit of 0.5 is worth 2^-24, as a subnormal's is, so the addition does the rounding.
    const Bits subnormal = (Bits)((Vec)magnitude + 0.5f) - (Bits)splat(0.5f);
    result = magnitude < (113u << 23) ? subnormal : normal;
    result = (result > 0x7C00 ? Bits{} + 0x7C00 : result) | (bits >> 16 & 0x8000);
  }
  const Bits nan = Bits{} + 0x7FFF;
  return __builtin_convertvector(magnitude > 0x7F800000 ? nan : result, Halves);
}

// Elements of one dtype. `count` says how many remain: past it, loads give 0 and stores stop.
struct Array {
  void* data;
  Dtype dtype;

  Array(const void* data, Dtype dtype = kFloat32) : data(const_cast<void*>(data)), dtype(dtype) {}

  INLINE char* address(i64 index) const {
    return static_cast<char*>(data) + index * (dtype == kFloat32 ? 4 : 2);
  }

  INLINE Array operator+(i64 index) const { return {address(index), dtype}; }

  INLINE Vec load(i64 index, i64 count = kLanes) const {
    if (count < kLanes) return count > 0 ? load_tail(index, count) : Vec{};
    if (dtype == kFloat32) return read<Vec>(address(index));
    return widen(read<Halves>(address(index)), dtype);
  }

  INLINE void store(i64 index, Vec v, i64 count = kLanes) const {
    if (count < kLanes) {
      if (count > 0) store_tail(index, v, count);
    } else if (dtype == kFloat32) {
      std::memcpy(address(index), &v, sizeof v);
    } else {
      const Halves halves = narrow(v, dtype);
      std::memcpy(address(index), &halves, sizeof halves);
    }
  }

 private:
  template <class T>
  static INLINE T read(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
  }

  __attribute__((noinline)) Vec load_tail(i64 index, i64 count) const {
    char whole[sizeof(Vec)] = {};
    std::memcpy(whole, address(index), address(count) - address(0));
    return dtype == kFloat32 ? read<Vec>(whole) : widen(read<Halves>(whole), dtype);
  }

  __attribute__((noinline)) void store_tail(i64 index, Vec v, i64 count) const {
    const Halves halves = narrow(v, dtype);
    const void* whole = dtype == kFloat32 ? static_cast<const void*>(&v) : &halves;
    std::memcpy(address(index), whole, address(count) - address(0));
  }
};
