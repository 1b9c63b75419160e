// Vector loads and stores that convert between an array's type and the lanes' type.
#pragma once

#include <torch/headeronly/util/Half.h>

#include "cpu/primitives.h"
#include "cpu/tuning.h"

namespace paddle_ops::cpu {

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using HalfBits = Vector<uint16_t, kLanes<Floats>>;

LANE_FN Floats widen(HalfBits bits, Half) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(reinterpret<__m256i>(bits));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(reinterpret<__m128i>(bits));
#else
  using torch::headeronly::Half;
  return from_lanes<Floats>([&](int k) { return float{Half(bits[k], Half::from_bits())}; });
#endif
}

LANE_FN HalfBits narrow(Floats v, Half) {
#ifdef PADDLE_OPS_X86
  return reinterpret<HalfBits>(PADDLE_OPS_X86(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT));
#else
  return from_lanes<HalfBits>([&](int k) { return torch::headeronly::Half(v[k]).x; });
#endif
}

LANE_FN Floats widen(HalfBits bits, BFloat16) {
#if defined(__AVX512F__)
  const auto words = _mm512_cvtepu16_epi32(reinterpret<__m256i>(bits));
#elif defined(__AVX2__)
  const auto words = _mm256_cvtepu16_epi32(reinterpret<__m128i>(bits));
#else
  const auto words = __builtin_convertvector(bits, Words);
#endif
  return reinterpret<Floats>(reinterpret<Words>(words) << 16);
}

// Rounds to nearest even in integer arithmetic, because the AVX-512 instruction flushes subnormals.
// A NaN is truncated, and remains NaN because it is quiet or came from a bfloat16.
LANE_FN HalfBits narrow(Floats v, BFloat16) {
  const Words bits = reinterpret<Words>(v);
#if defined(__AVX512F__)
  const auto words = reinterpret<__m512i>(bits);
  const auto carry =
      _mm512_mask_blend_epi32(_mm512_test_epi32_mask(words, _mm512_set1_epi32(1 << 16)),
                              _mm512_set1_epi32(0x7fff), _mm512_set1_epi32(0x8000));
  const auto rounded =
      _mm512_mask_add_epi32(words, _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q), words, carry);
  const auto upper_halves =
      reinterpret<__m512i>(from_lanes<Vector<uint16_t>>([](int k) { return 2 * k + 1; }));
  return reinterpret<HalfBits>(
      _mm512_castsi512_si256(_mm512_permutexvar_epi16(upper_halves, rounded)));
#else
  const Words rounded = (bits + ((0x7fff + (bits >> 16 & 1)) & reinterpret<Words>(v == v))) >> 16;
#if defined(__AVX2__)
  const auto words = reinterpret<__m256i>(rounded);
  return reinterpret<HalfBits>(
      _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
#else
  return __builtin_convertvector(rounded, HalfBits);
#endif
#endif
}

// The vector of T that has V's number of lanes.
template <class V, class T>
using Stored = Vector<std::conditional_t<sizeof(T) == 2, uint16_t, T>, kLanes<V>>;

template <class Raw>
LANE_FN Raw load_partial(const void* from, int count) {
  const int bytes = count * sizeof(Element<Raw>);
#if defined(__AVX512F__)
  if constexpr (sizeof(Raw) == 64)
    return reinterpret<Raw>(_mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from));
  else
    return reinterpret<Raw>(_mm256_maskz_loadu_epi8((uint32_t{1} << bytes) - 1, from));
#elif defined(__AVX2__)
  if constexpr (sizeof(Raw) == 32) {
    const auto lane_mask = reinterpret<__m256i>(get_lane_indices<Words>() < bytes / 4);
    return reinterpret<Raw>(_mm256_maskload_epi32(static_cast<const int*>(from), lane_mask));
  } else {  // 32-bit masks exclude the last element of an odd count
    const auto lane_mask = reinterpret<__m128i>(get_lane_indices<Vector<int32_t, 4>>() < bytes / 4);
    const Raw words =
        reinterpret<Raw>(_mm_maskload_epi32(static_cast<const int*>(from), lane_mask));
    if (bytes % 4 == 0) return words;
    const auto is_last = from_lanes<Raw>([](int k) { return k + 1; }) == splat<Raw>(count);
    return is_last ? splat<Raw>(static_cast<const Element<Raw>*>(from)[count - 1]) : words;
  }
#else
  Raw raw{};
  std::memcpy(&raw, from, bytes);
  return raw;
#endif
}

template <class Raw>
LANE_FN void store_partial(void* to, Raw raw, int count) {
  const int bytes = count * sizeof(Element<Raw>);
#if defined(__AVX512F__)
  if constexpr (sizeof(Raw) == 64)
    return _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, reinterpret<__m512i>(raw));
  else
    return _mm256_mask_storeu_epi8(to, (uint32_t{1} << bytes) - 1, reinterpret<__m256i>(raw));
#elif defined(__AVX2__)
  if constexpr (sizeof(Raw) == 32) {
    const auto lane_mask = reinterpret<__m256i>(get_lane_indices<Words>() < bytes / 4);
    return _mm256_maskstore_epi32(static_cast<int*>(to), lane_mask, reinterpret<__m256i>(raw));
  } else {
    const auto lane_mask = reinterpret<__m128i>(get_lane_indices<Vector<int32_t, 4>>() < bytes / 4);
    if (bytes % 4) static_cast<Element<Raw>*>(to)[count - 1] = raw[count - 1];
    return _mm_maskstore_epi32(static_cast<int*>(to), lane_mask, reinterpret<__m128i>(raw));
  }
#else
  std::memcpy(to, &raw, bytes);
#endif
}

// The first `count` lanes; the others are 0 and their memory is not touched.
template <class V, class T>
LANE_FN V load(const T* from, int count = kLanes<V>) {
  Stored<V, T> raw{};
  if (count == kLanes<V>) {
    std::memcpy(&raw, from, sizeof raw);
  } else {
    raw = load_partial<Stored<V, T>>(from, count);
  }
  if constexpr (sizeof(T) == 2)
    return widen(raw, T{});
  else
    return __builtin_convertvector(raw, V);
}

template <class V, class T>
LANE_FN void store(T* to, V v, int count = kLanes<V>) {
  Stored<V, T> raw;
  if constexpr (sizeof(T) == 2)
    raw = narrow(v, T{});
  else
    raw = __builtin_convertvector(v, Stored<V, T>);
  if (count == kLanes<V>) {
    std::memcpy(static_cast<void*>(to), &raw, sizeof raw);
  } else {
    store_partial(to, raw, count);
  }
}

// Calls body(first, count) for each vector of V in `length` elements.
template <class V, class Body>
LANE_FN void for_each_vector(int64_t length, Body body) {
  int64_t first = 0;
  for (; first + kLanes<V> <= length; first += kLanes<V>) body(first, kLanes<V>);
  if (first < length) body(first, static_cast<int>(length - first));
}

}  // namespace paddle_ops::cpu
