#include "bitlathe/embedding.hpp"

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "ops/dispatches.hpp"
#include "runtime/arrays.hpp"
#include "weights/decoding.hpp"
#include "weights/residency.hpp"

namespace bitlathe {
namespace {

void add_range_check(LaunchList& list, const ArrayView& ids, std::int64_t rows) {
  list.add([ids, rows](std::span<const ArrayView> /*none*/, Stream /*stream*/) {
    for (std::int64_t i = 0; i < element_count(ids.shape); ++i) {
      if (const double id = entry_of(ids, i); id < 0 || id >= static_cast<double>(rows))
        throw value_error("an id is {}, but the weight's rows are 0 to {}", id, rows - 1);
    }
  });
}

void add_lookups(LaunchList& list, const PackedWeight& weight, const std::vector<ArrayView>& matrices,
                 const ArrayView& y) {
  const bool is_converted = weight.facts.target.family == Family::cpu && y.dtype != DType::float32;
  const ArrayView lines = is_converted ? list.workspace(DType::float32, y.shape) : y;
  for (std::int64_t first = 0; const ArrayView& ids : matrices) {
    if (weight.facts.memory == "cpu") add_range_check(list, ids, weight.rows());
    add_dequantize(list, weight, weight.all_experts(), ids, slice(lines, first, element_count(ids.shape)));
    first += element_count(ids.shape);
  }
  if (is_converted) list.add(weight.kernel(cpu_convert_request, DType::float32, y.dtype), lines, y);
}

LaunchList embedding_launches(const ArrayView& given_ids, const Weight& w, const ArrayView& out) {
  const PackedWeight& weight = w.packed();
  if (weight.shape.size() != 2)
    throw value_error("embedding takes a weight [N, K], but this one has shape {}", bracketed(weight.shape));
  ArrayView ids = checked_indices("ids", given_ids, weight.facts);
  const ArrayView y = operand("out", out, weight.facts);
  Shape shape = ids.shape;
  shape.push_back(weight.scheme.columns);
  const std::int64_t count = element_count(ids.shape);
  if (y.shape != shape || (count > 0 && !are_alike(y, reshaped(y, shape)))) {
    throw value_error("out has shape {} and strides {}, but must be a contiguous {}", bracketed(y.shape),
                      bracketed(y.strides), bracketed(shape));
  }
  if (extents_overlap(ids, y)) throw value_error("out shares its memory with ids");
  if (count == 0) return {};
  if (ids.shape.empty()) ids = reshaped(ids, {1});
  return while_resident(w, [&weight, matrices = as_matrices(ids), lines = reshaped(y, {count, shape.back()})](
                               LaunchList& list) { add_lookups(list, weight, matrices, lines); });
}

}  // namespace

void embedding(const ArrayView& ids, const Weight& w, const ArrayView& out, Stream stream) {
  LaunchList list = embedding_launches(ids, w, out);
  if (list.launches.empty()) return;
  if (!queue::is_recording()) return run_once(w, std::move(list), stream);
  Device& device = *w.packed().device;
  queue::Dispatch dispatch{"embedding " + bracketed(out.shape),
                           rough_seconds(device, 4.0 * static_cast<double>(bytes_of(out)), 0),
                           !w.packed().blocks.empty()};
  dispatch.add(checked("ids", ids), false);
  dispatch.add(checked("out", out), true);
  dispatch.prepare = [w, &device](std::span<const ArrayView> arrays) {
    return bound_to(device, embedding_launches(arrays[0], w, arrays[1]));
  };
  queue::record(device, std::move(dispatch));
}

}  // namespace bitlathe
