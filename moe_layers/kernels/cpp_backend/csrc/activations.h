// Elementwise functions with their slopes, accurate to fp32 rounding. NaN goes through them all.
#pragma once

#include "simd.h"

enum Function : i64 { kSilu, kGelu, kGeluTanh, kRelu, kSquaredRelu };

// e^x for x <= 0; exactly 0 where the result would be subnormal.
INLINE Vec exp_negative(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec shifted = x * 1.44269504f + kRounder, power = shifted - kRounder;
  const Vec rest = x - power * 0.693145752f - power * 1.42860677e-6f;
  Vec series = splat(1.f / 5040);
  for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = series * rest + term;
  }
  return x < -87.f ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

INLINE Vec absolute(Vec x) { return (Vec)((Bits)x & 0x7FFFFFFF); }

INLINE Vec sigmoid(Vec x) {
  const Vec small = exp_negative(-absolute(x));
  return (x < 0.f ? small : splat(1)) / (1.f + small);
}

struct Point {
  Vec value, slope;
};

INLINE Point evaluate(Function function, Vec x, float sigmoid_slope) {
  switch (function) {
    case kSilu: {
      const Vec steep = x * sigmoid_slope, gate = sigmoid(steep);
      return {x * gate, gate * (1.f + steep * (1.f - gate))};
    }
    case kGelu: {
      // The normal distribution's tail, by formula 7.1.26 of Abramowitz and Stegun.
      const Vec bell = exp_negative(-0.5f * x * x), t = 1.f / (1.f + 0.231641888f * absolute(x));
      Vec series = splat(1.061405429f);
      for (const float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
        series = series * t + term;
      }
      const Vec tail = 0.5f * series * t * bell, below = x < 0.f ? tail : 1.f - tail;
      return {x * below, below + 0.398942280f * x * bell};
    }
    case kGeluTanh: {
      constexpr float kLinear = 1.595769122f, kCubic = 0.044715f * kLinear;
      const Vec gate = sigmoid(x * (kLinear + kCubic * x * x));
      return {x * gate, gate + x * gate * (1.f - gate) * (kLinear + 3 * kCubic * x * x)};
    }
    case kRelu:
      return {x <= 0.f ? Vec{} : x, x <= 0.f ? Vec{} : splat(1)};
    default: {
      const Vec positive = x <= 0.f ? Vec{} : x;
      return {positive * positive, 2.f * positive};
    }
  }
}

// An activation's two halves. The fields are in the order of `activation_fields` in experts.py.
struct Activation {
  Function function;
  double clamp, offset, sigmoid_slope;  // a clamp of 0 is none

  INLINE Point gate(Vec x) const {
    Vec clamped = x;
    if (clamp) clamped = x > splat(clamp) ? splat(clamp) : x;
    Point point = evaluate(function, clamped, sigmoid_slope);
    if (clamp) point.slope = x > splat(clamp) ? Vec{} : point.slope;
    return point;
  }

  INLINE Vec linear(Vec x) const {
    if (clamp) {
      const Vec limit = splat(clamp);
      x = x > limit ? limit : x < -limit ? -limit : x;
    }
    return offset ? x + splat(offset) : x;
  }

  INLINE Vec linear_gradient(Vec x, Vec grad) const {
    if (!clamp) return grad;
    return absolute(x) > splat(clamp) ? Vec{} : grad;
  }
};

// 0 or `scale` for each column, by the hash in dropout.py.
INLINE Vec dropout_multipliers(Bits keys, Bits columns, uint32_t threshold, float scale) {
  Bits bits = keys + columns * 0x61C88647u;
  bits = (bits ^ bits >> 16) * 0x21F0AAADu;
  bits = (bits ^ bits >> 15) * 0x735A2D97u;
  return bits >> 8 >= threshold ? splat(scale) : Vec{};
}
