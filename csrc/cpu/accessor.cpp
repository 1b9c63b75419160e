#include "cpu/accessor.h"

#include "cpu/memory.h"

namespace paddle_ops::cpu {
namespace {

// Converts between a dtype and its compute dtype, or between float32 and float64.
void convert(const void* from, DType from_dtype, void* to, DType to_dtype, int64_t count) {
  with_float_type(from_dtype, [&]<class From>(From) {
    with_float_type(to_dtype, [&]<class To>(To) {
      if constexpr (can_convert(kDType<From>, kDType<To>) ||
                    can_convert(kDType<To>, kDType<From>)) {
        using V = Vector<std::conditional_t<sizeof(From) + sizeof(To) >= 12, double, float>>;
        for_each_vector<V>(count, [&](int64_t k, int lanes) INLINED {
          store(static_cast<To*>(to) + k, load<V>(static_cast<const From*>(from) + k, lanes),
                lanes);
        });
      }
    });
  });
}

template <class Body>
void with_word(int bytes, Body body) {
  bytes == 2 ? body(uint16_t{}) : bytes == 4 ? body(uint32_t{}) : body(uint64_t{});
}

// Calls body(offset, done, length) for each run along the calculator's innermost axis.
template <class Body>
void for_each_run(const OffsetCalculator& calculator, int64_t first, int64_t count, Body body) {
  if (calculator.rank == 1) return body(first * calculator.stride[0], 0, count);
  for (int64_t done = 0; done < count;) {
    const int64_t index = first + done, run = index / calculator.size[0];
    int64_t skipped = index - run * calculator.size[0];
    int64_t start = calculator.get_offset(index - skipped);
    for (int64_t remaining_runs = calculator.size[1] - run % calculator.size[1];
         remaining_runs > 0 && done < count; --remaining_runs) {
      const int64_t length = std::min(calculator.size[0] - skipped, count - done);
      body(start + skipped * calculator.stride[0], done, length);
      done += length;
      skipped = 0;
      start += calculator.stride[1];
    }
  }
}

// Copies a short range as two overlapping fixed-size moves, which need no call or loop.
template <int Move>
LANE_FN void copy_bytes(const char* from, char* to, int64_t bytes) {
  if (bytes <= 2 * Move) {
    std::memcpy(to, from, Move), std::memcpy(to + bytes - Move, from + bytes - Move, Move);
  } else if constexpr (Move < 32) {
    copy_bytes<2 * Move>(from, to, bytes);
  } else {
    std::memcpy(to, from, bytes);
  }
}

template <class Word>
LANE_FN void copy_run(const Word* from, int64_t from_step, Word* to, int64_t to_step,
                      int64_t count) {
  if (from_step == 1 && to_step == 1) {
    copy_bytes<sizeof(Word)>(reinterpret_cast<const char*>(from), reinterpret_cast<char*>(to),
                             count * sizeof(Word));
  } else if (from_step == 2 && to_step == 1) {  // vectorized by the compiler
    for (int64_t k = 0; k < count; ++k) to[k] = from[2 * k];
  } else if (from_step == 0 && to_step == 1) {
    std::fill_n(to, count, *from);
  } else {
#pragma GCC unroll 4
    for (int64_t k = 0; k < count; ++k) to[k * to_step] = from[k * from_step];
  }
}

// A set bit becomes a pattern that is a normal, nonzero number in every float dtype.
template <class Word>
void unpack_bits(const uint8_t* bytes, int64_t first, int64_t count, Word* to) {
  using V = Vector<Word, std::min<int>(16, kVectorBytes / sizeof(Word))>;
  constexpr Word kSet = Word{1} << (8 * sizeof(Word) - 2);
  const auto unpack_bit = [&](int64_t k) {
    to[k] = bytes[(first + k) / 8] >> (first + k) % 8 & 1 ? kSet : 0;
  };
  int64_t k = 0;
  for (; k < count && (first + k) % 8; ++k) unpack_bit(k);
  for (; k + 16 <= count; k += 16) {
    uint16_t bits;
    std::memcpy(&bits, bytes + (first + k) / 8, sizeof bits);
    for (int lane = 0; lane < 16; lane += kLanes<V>) {
      const V lane_bits = from_lanes<V>([&](int j) { return 1 << (lane + j); });
      const V flags = (splat<V>(bits) & lane_bits) != 0 ? splat<V>(kSet) : V{};
      std::memcpy(to + k + lane, &flags, sizeof flags);
    }
  }
  for (; k < count; ++k) unpack_bit(k);
}

template <class Word>
void pack_bits(const Word* from, int64_t first, int64_t count, uint8_t* bytes) {
  // Another thread may own the other bits of the first and last bytes.
  const auto write_shared_byte = [&](int64_t begin, int64_t end) {
    if (begin == end) return;
    uint8_t owned_bits = 0, set_bits = 0;
    for (int64_t k = begin; k < end; ++k) {
      owned_bits |= 1 << (first + k) % 8;
      set_bits |= (from[k] != 0) << (first + k) % 8;
    }
    __atomic_fetch_and(bytes + (first + begin) / 8, ~owned_bits, __ATOMIC_RELAXED);
    __atomic_fetch_or(bytes + (first + begin) / 8, set_bits, __ATOMIC_RELAXED);
  };
  const int64_t head = std::min(count, -first & 7), full_byte_count = (count - head) / 8;
  alignas(64) uint8_t flags[kBufferElements];
  for (int64_t k = 0; k < full_byte_count * 8; ++k) flags[k] = from[head + k] != 0;
  for (int64_t k = 0; k < full_byte_count; ++k) {
    uint64_t packed_flags;
    std::memcpy(&packed_flags, flags + 8 * k, sizeof packed_flags);
    // The product moves bit 0 of byte j to bit 56 + j.
    bytes[(first + head) / 8 + k] = packed_flags * 0x0102040810204080 >> 56;
  }
  write_shared_byte(0, head);
  write_shared_byte(head + full_byte_count * 8, count);
}

}  // namespace

void Accessor::read(int64_t first, int64_t count, void* to) const {
  if (operand_.dtype == DType::Bit) {
    return with_word(get_element_size(loop_dtype_), [&]<class Word>(Word) {
      unpack_bits(reinterpret_cast<uint8_t*>(operand_.data), first, count, static_cast<Word*>(to));
    });
  }
  const bool needs_conversion = operand_.dtype != loop_dtype_;
  if (needs_conversion && operand_.data && calculator_.is_dense()) {
    return convert(operand_.data + first * bytes_, operand_.dtype, to, loop_dtype_, count);
  }
  Buffer raw;
  with_word(bytes_, [&]<class Word>(Word) {
    Word* const words = static_cast<Word*>(needs_conversion ? raw.bytes : to);
    if (!operand_.data)
      return void(std::fill_n(words, count, static_cast<Word>(operand_.constant)));
    const Word* const data = reinterpret_cast<Word*>(operand_.data);
    for_each_run(calculator_, first, count,
                 [&](int64_t offset, int64_t done, int64_t length) INLINED {
                   copy_run(data + offset, calculator_.stride[0], words + done, 1, length);
                 });
  });
  if (needs_conversion) convert(raw.bytes, operand_.dtype, to, loop_dtype_, count);
}

void Accessor::write(int64_t first, int64_t count, const void* from) const {
  if (operand_.dtype == DType::Bit) {
    return with_word(get_element_size(loop_dtype_), [&]<class Word>(Word) {
      pack_bits(static_cast<const Word*>(from), first, count,
                reinterpret_cast<uint8_t*>(operand_.data));
    });
  }
  Buffer raw;
  if (operand_.dtype != loop_dtype_) {
    if (calculator_.is_dense())
      return convert(from, loop_dtype_, operand_.data + first * bytes_, operand_.dtype, count);
    convert(from, loop_dtype_, raw.bytes, operand_.dtype, count);
    from = raw.bytes;
  }
  with_word(bytes_, [&]<class Word>(Word) {
    Word* const data = reinterpret_cast<Word*>(operand_.data);
    for_each_run(calculator_, first, count,
                 [&](int64_t offset, int64_t done, int64_t length) INLINED {
                   copy_run(static_cast<const Word*>(from) + done, 1, data + offset,
                            calculator_.stride[0], length);
                 });
  });
}

}  // namespace paddle_ops::cpu
