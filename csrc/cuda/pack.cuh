// Loads and stores a thread's pack of one operand, converting to and from the compute type.
#pragma once

#include <cuda_pipeline.h>

#include "cuda/accessor.cuh"
#include "cuda/element.cuh"
#include "cuda/pack_index.h"

namespace paddle_ops::cuda {

template <int Words>
struct alignas(Words >= 4 ? 16 : 4 * Words) Raw {
  uint32_t word[Words];
};

// Reads N contiguous 16-bit values at any address. It loads aligned words, starting one element
// early if necessary, and shifts them later, so that several loads can be in flight.
template <int N>
struct UnalignedHalves {
  uint32_t is_odd, last;

  LANE_FN void load(const void* address, uint32_t* words) {
    const uint16_t* const first = static_cast<const uint16_t*>(address);
    is_odd = reinterpret_cast<uintptr_t>(first) / 2 % 2, last = first[N - 1];
#pragma unroll
    for (int k = 0; k < N / 2; ++k) words[k] = reinterpret_cast<const uint32_t*>(first - is_odd)[k];
  }

  LANE_FN void shift(uint32_t* words) const {
#pragma unroll
    for (int k = 0; k < N / 2; ++k)
      words[k] = __funnelshift_r(words[k], k + 1 < N / 2 ? words[k + 1] : last, 16 * is_odd);
  }
};

// N elements in their storage format, each of MaxBytes or MinBytes bytes; A is the compute type.
// Loading and decoding are separate, so that several loads can be in flight. load_full() and
// store<true>() require a full pack of an operand that is not kScattered.
template <class A, int N, int MaxBytes, int MinBytes>
class Pack {
 public:
  static constexpr uint32_t kFull = (1 << N) - 1;

  // Loads the first `count` packs, which are `stride` elements apart.
  template <int U, bool Slices = true>
  static LANE_FN void load_full(const Accessor& operand, uint32_t first, uint32_t stride,
                                uint32_t count, Pack (&packs)[U]) {
    uint32_t offset[U];
    operand.get_offsets(first, stride, offset);
    const auto for_each = [&](auto load) {
#pragma unroll
      for (int u = 0; u < U; ++u) {
        if (u == 0 || u < count) load(packs[u], offset[u]);
      }
    };
    with_width(operand, [&]<class Word>(Word) {
      const Word* const data = reinterpret_cast<const Word*>(operand.data);
      if (operand.mode == Accessor::kWide) {
        for_each([&](Pack& pack, uint32_t at) {
          copy<Word>(*reinterpret_cast<const Wide<Word>*>(data + at), pack.raw);
        });
      } else if (operand.mode >= Accessor::kUnaligned) {
        [[maybe_unused]] const uint32_t split =
            Slices ? avoid_splits(operand, first, stride, count, offset) : 0;
        load_unaligned(data, offset, count, packs);
        if constexpr (Slices) {
          if (split) gather_splits<Word>(operand, first, stride, split, packs);
        }
      } else {
        for_each([&](Pack& pack, uint32_t at) {
          const Word value = data ? data[at] : operand.constant;
#pragma unroll
          for (int j = 0; j < N; ++j) pack.set_lane(j, value);
        });
      }
    });
  }

  // Starts copying a full pack to `destination` in shared memory. An unaligned pack is only
  // prefetched into the L2 cache.
  static LANE_FN void copy_async(const Accessor& operand, uint32_t first, Raw<4>& destination) {
    with_width(operand, [&]<class Word>(Word) {
      const Word* const from =
          reinterpret_cast<const Word*>(operand.data) + operand.get_offset(first);
      if (operand.mode == Accessor::kWide)
        __pipeline_memcpy_async(&destination, from, sizeof(Wide<Word>));
      else if (operand.data)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
    });
  }

  static LANE_FN void read_copied(const Accessor& operand, uint32_t first,
                                  const Raw<4>& destination, Pack (&pack)[1]) {
    if (operand.mode == Accessor::kWide)
      pack[0].raw = destination;
    else
      load_full(operand, first, 0, 1, pack);
  }

  // The lanes of any pack, each in its own register, because packing them would stall on the loads.
  struct Gathered {
    std::conditional_t<MaxBytes == 8, uint64_t, uint32_t> lane[N];

    LANE_FN void load(const Accessor& operand, PackIndex index) {
      uint32_t offset[N];
      operand.get_offsets(index.first, index.step, offset);
      const auto for_each = [&](auto load) {
        if (index.valid == kFull) {
#pragma unroll
          for (int j = 0; j < N; ++j) lane[j] = load(offset[j]);
        } else {
#pragma unroll
          for (int j = 0; j < N; ++j) lane[j] = index.valid >> j & 1 ? load(offset[j]) : 0;
        }
      };
      if (operand.mode == Accessor::kAbsent) {
#pragma unroll
        for (int j = 0; j < N; ++j) lane[j] = operand.constant;
      } else {
        with_width(operand, [&]<class Word>(Word) {
          for_each([&](uint32_t at) { return reinterpret_cast<const Word*>(operand.data)[at]; });
        });
      }
    }

    LANE_FN void decode(const Accessor& operand, A (&values)[N]) const {
      Pack pack;
      with_width(operand, [&]<class Word>(Word) {
#pragma unroll
        for (int j = 0; j < N; ++j) pack.set_lane(j, static_cast<Word>(lane[j]));
      });
      pack.decode(operand, values);
    }
  };

  // Loads and decodes any pack.
  static LANE_FN void read(const Accessor& operand, PackIndex index, A (&values)[N]) {
    if (operand.mode < Accessor::kSliced &&
        (index.valid == kFull || operand.mode < Accessor::kWide)) {
      Pack pack[1];
      load_full<1, false>(operand, index.first, 0, 1, pack);
      pack[0].decode(operand, values);
    } else {
      Gathered gathered;
      gathered.load(operand, index);
      gathered.decode(operand, values);
    }
  }

  LANE_FN void decode(const Accessor& operand, A (&values)[N]) const {
    with_width(operand, [&]<class Word>(Word) {
      if constexpr (sizeof(Word) == 2) {
        operand.dtype == DType::F16 ? decode_halves(values, Half{})
                                    : decode_halves(values, BFloat16{});
      } else {
#pragma unroll
        for (int j = 0; j < N; ++j) values[j] = reinterpret<Number<Word>>(lane<Word>(j));
      }
    });
  }

  // IsFull guarantees that the pack is full and the operand is not kScattered.
  template <bool IsFull>
  static LANE_FN void store(const Accessor& operand, PackIndex index, const A (&values)[N]) {
    if (operand.mode == Accessor::kAbsent) return;
    const bool is_full = IsFull || (operand.mode == Accessor::kWide && index.valid == kFull);
    with_width(operand, [&]<class Word>(Word) {
      Pack pack;
      pack.encode<Word>(operand, values);
      Word* const data = reinterpret_cast<Word*>(operand.data);
      if (is_full) {
        Wide<Word> wide;
        copy<Word>(pack.raw, wide);
        *reinterpret_cast<Wide<Word>*>(data + operand.get_offset(index.first)) = wide;
        return;
      }
      uint32_t offset[N];
      operand.get_offsets(index.first, index.step, offset);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        if (index.valid >> j & 1) data[offset[j]] = pack.lane<Word>(j);
      }
    });
  }

 private:
  template <int Bytes>
  using WordType =
      std::conditional_t<Bytes == 2, uint16_t, std::conditional_t<Bytes == 4, uint32_t, uint64_t>>;

  template <class Word>
  using Wide = Raw<N * sizeof(Word) / 4>;

  template <class Word>
  using Number = std::conditional_t<sizeof(Word) == sizeof(A), A, float>;

  template <class Body>
  static LANE_FN void with_width(const Accessor& operand, Body body) {
    if (MaxBytes == MinBytes || operand.dtype == kDType<A>)
      body(WordType<MaxBytes>{});
    else
      body(WordType<MinBytes>{});
  }

  // Returns a bit for each pack that crosses two runs of a slice, and sets its offset to 0.
  template <int U>
  static LANE_FN uint32_t avoid_splits(const Accessor& operand, uint32_t first, uint32_t stride,
                                       uint32_t count, uint32_t (&offset)[U]) {
    if (operand.mode != Accessor::kSliced) return 0;
    const FastDivmod run = operand.carry[0].span;
    uint32_t split = 0;
#pragma unroll
    for (int u = 0; u < U; ++u) {
      uint32_t index = first + u * stride;
      if (u < count && run.divmod(index) + N > run.divisor) split |= 1 << u, offset[u] = 0;
    }
    return split;
  }

  template <class Word, int U>
  static LANE_FN void gather_splits(const Accessor& operand, uint32_t first, uint32_t stride,
                                    uint32_t split, Pack (&packs)[U]) {
#pragma unroll 1
    for (; split; split &= split - 1) {
      const uint32_t pack_index = __ffs(split) - 1;
      uint32_t offset[N];
      operand.get_offsets(first + pack_index * stride, 1, offset);
      Pack pack;
#pragma unroll
      for (int j = 0; j < N; ++j)
        pack.set_lane(j, reinterpret_cast<const Word*>(operand.data)[offset[j]]);
#pragma unroll
      for (int u = 0; u < U; ++u) {
        if (u == pack_index) packs[u] = pack;
      }
    }
  }

  template <class Word, int U>
  static LANE_FN void load_unaligned(const Word* data, const uint32_t (&offset)[U], uint32_t count,
                                     Pack (&packs)[U]) {
    if constexpr (sizeof(Word) > 2) {
#pragma unroll
      for (int k = 0; k < U * N; ++k) {
        if (k / N < count) packs[k / N].set_lane(k % N, data[offset[k / N] + k % N]);
      }
    } else {
      UnalignedHalves<N> loads[U];
#pragma unroll
      for (int u = 0; u < U; ++u) {
        if (u < count) loads[u].load(data + offset[u], packs[u].raw.word);
      }
#pragma unroll
      for (int u = 0; u < U; ++u) {
        if (u < count) loads[u].shift(packs[u].raw.word);
      }
    }
  }

  template <class Word, class From, class To>
  static LANE_FN void copy(const From from, To& to) {
#pragma unroll
    for (int k = 0; k < N * sizeof(Word) / 4; ++k) to.word[k] = from.word[k];
  }

  template <class Word>
  LANE_FN void set_lane(int j, Word value) {
    if constexpr (sizeof(Word) == 2)
      raw.word[j / 2] = j % 2 ? __byte_perm(raw.word[j / 2], value, 0x5410) : value;
    else if constexpr (sizeof(Word) == 4)
      raw.word[j] = value;
    else
      raw.word[2 * j] = value, raw.word[2 * j + 1] = value >> 32;
  }

  template <class Word>
  LANE_FN Word lane(int j) const {
    if constexpr (sizeof(Word) == 2)
      return raw.word[j / 2] >> j % 2 * 16;
    else if constexpr (sizeof(Word) == 4)
      return raw.word[j];
    else
      return raw.word[2 * j] | uint64_t{raw.word[2 * j + 1]} << 32;
  }

  template <class Word>
  LANE_FN void encode(const Accessor& operand, const A (&values)[N]) {
    if constexpr (sizeof(Word) == 2) {
      operand.dtype == DType::F16 ? encode_halves(values, Half{})
                                  : encode_halves(values, BFloat16{});
    } else {
#pragma unroll
      for (int j = 0; j < N; ++j)
        set_lane(j, reinterpret<Word>(static_cast<Number<Word>>(values[j])));
    }
  }

  template <class T>
  LANE_FN void decode_halves(A (&values)[N], T type) const {
#pragma unroll
    for (int j = 0; j < N; j += 2) {
      const float2 pair = widen_pair(raw.word[j / 2], type);
      values[j] = pair.x, values[j + 1] = pair.y;
    }
  }

  template <class T>
  LANE_FN void encode_halves(const A (&values)[N], T type) {
#pragma unroll
    for (int j = 0; j < N; j += 2) raw.word[j / 2] = narrow_pair(values[j], values[j + 1], type);
  }

  Raw<N * MaxBytes / 4> raw;
};

}  // namespace paddle_ops::cuda
