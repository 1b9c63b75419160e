#include "tensors/tensor_list_checks.h"

#include "tensors/overlap.h"

namespace paddle_ops {
namespace {

struct Pair {
  TensorPair arrays;
  Extent written, read;
  size_t index;
  bool has_same_layout;  // y has x's strides

  bool is_duplicate(const Pair& other) const {
    return has_same_layout && other.has_same_layout && written == other.written &&
           read == other.read && arrays.x_dtype == other.arrays.x_dtype &&
           arrays.y_dtype == other.arrays.y_dtype;
  }

  bool is_self_update() const {
    return has_same_layout && written == read && arrays.x_dtype == arrays.y_dtype;
  }
};

bool have_same_strides(const Argument& x, const Argument& y) {
  for (int64_t d = 0; d < x.rank(); ++d) {
    if (x.sizes[d] > 1 && x.strides[d] != y.strides[d]) return false;
  }
  return true;
}

// Requires the pairs' written extents to be sorted and disjoint.
bool is_written(std::span<const Pair> pairs, Extent extent) {
  const auto next = std::ranges::partition_point(
      pairs, [&](const Pair& pair) { return pair.written.end <= extent.begin; });
  return next != pairs.end() && next->written.overlaps(extent);
}

}  // namespace

std::optional<IndependentPairs> find_independent_pairs(const DeviceContext& context,
                                                       std::span<const Tensor> xs,
                                                       std::span<const Tensor> ys,
                                                       const OptionalTensor& scalar) {
  const auto is_supported = [&](const Tensor& tensor) {
    return context.is_on_device(tensor) && is_float(tensor);
  };
  if (xs.size() != ys.size() || !context.has_memory()) return {};
  std::vector<Pair> pairs;
  pairs.reserve(xs.size());
  for (size_t k = 0; k < xs.size(); ++k) {
    if (!is_supported(xs[k]) || !is_supported(ys[k])) return {};
    const Argument x(xs[k]), y(ys[k]);
    if (!std::ranges::equal(x.sizes, y.sizes) || !can_convert(y.dtype, get_compute_dtype(x.dtype)))
      return {};
    if (x.numel == 0) continue;
    if (!is_dense(x)) return {};
    const TensorPair arrays{x.mutable_data(), y.data(), x.numel, x.dtype, y.dtype};
    pairs.push_back({arrays, {x, arrays.x}, {y, arrays.y}, k, have_same_strides(x, y)});
  }

  std::ranges::sort(pairs, {}, [](const Pair& pair) { return pair.written.begin; });
  pairs.erase(std::ranges::unique(pairs, &Pair::is_duplicate).begin(), pairs.end());
  const auto outputs_overlap = [](const Pair& a, const Pair& b) {
    return a.written.overlaps(b.written);
  };
  if (std::ranges::adjacent_find(pairs, outputs_overlap) != pairs.end()) return {};
  if (scalar) {
    if (!is_supported(*scalar) || scalar->numel() != 1) return {};
    const Argument element(*scalar);
    if (is_written(pairs, {element, element.data()})) return {};
  }

  IndependentPairs result;
  result.same_layout.reserve(pairs.size());
  for (const Pair& pair : pairs) {
    if (!pair.is_self_update() && is_written(pairs, pair.read)) return {};
    pair.has_same_layout ? result.same_layout.push_back(pair.arrays)
                         : result.other_layout_indices.push_back(pair.index);
  }
  return result;
}

}  // namespace paddle_ops
