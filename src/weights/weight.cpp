#include "bitlathe/weight.hpp"

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "runtime/arrays.hpp"
#include "weights/packed_weight.hpp"
#include "weights/residency.hpp"
#include "weights/scheme_constants.hpp"

namespace bitlathe {
namespace {

Request dequantize_request(const PackedWeight& weight, DType out) {
  return gpu_dequantize_request(weight.scheme, weight.packing, out);
}

// `out` has the matrices from `first` on.
void add_dequantize(LaunchList& list, const PackedWeight& weight, std::int64_t first, const ArrayView& out) {
  if (weight.facts.target.family != Family::cpu) {
    list.add(weight.kernel(dequantize_request, out.dtype),
             weight.fields(weight.has_experts_apart() ? weight.expert(first) : weight.all_experts()), weight.columns,
             out);
    return;
  }
  list.add([&weight, first, out](std::span<const ArrayView> /*none*/, Stream /*stream*/) {
    const std::int64_t columns = weight.scheme.columns;
    for_each_slab(out.shape, [&](std::int64_t first_row, std::int64_t rows) {
      const Slab slab = weight.unpack(first * weight.rows() + first_row, rows);
      const std::span values(static_cast<float*>(out.data) + first_row * columns, rows * columns);
      for (std::int64_t row = 0; row < rows; ++row)
        decode_row(weight.scheme, slab, row, values.subspan(row * columns, columns));
    });
  });
}

}  // namespace

const Shape& Weight::shape() const { return packed_->shape; }
const std::string& Weight::dtype() const { return packed_->scheme.format.name; }
const std::string& Weight::device() const { return packed_->facts.name; }
std::int64_t Weight::nbytes() const { return packed_->size; }

LaunchList dequantize_launches(const Weight& w, const ArrayView& out) {
  const PackedWeight& weight = w.packed();
  const ArrayView stack = reshaped(out, {weight.matrices(), weight.rows(), weight.scheme.columns});
  if (!weight.has_experts_apart())
    return while_resident(w, [=](LaunchList& list) { add_dequantize(list, w.packed(), 0, stack); });
  LaunchList list;
  list.add([w, stack](std::span<const ArrayView> /*none*/, Stream stream) {
    for (std::int64_t expert = 0; expert < stack.shape[0]; ++expert) {
      const Hold hold(w.packed(), expert, stream, false);
      LaunchList one;
      add_dequantize(one, w.packed(), expert, slice(stack, expert, 1));
      bound_to(*w.packed().device, std::move(one))(stream);
    }
  });
  return list;
}

Array Weight::dequantize() const {
  Array result = new_array(*packed_->device, DType::float32, packed_->shape);
  run_once(*this, dequantize_launches(*this, result.view), nullptr);
  packed_->device->synchronize(nullptr);
  return result;
}

Weight Weight::to(std::string_view device) const {
  Device& destination = device_named(device);
  return &destination == packed_->device ? *this : packed_on(destination, source_of(*this));
}

Weight Weight::shard(std::int64_t axis, std::int64_t rank, std::int64_t world) const {
  return packed_on(*packed_->device, shard_of(source_of(*this), axis, rank, world));
}

Weight concat(std::span<const Weight> weights, bool interleave) {
  std::vector<WeightSource> parts;
  for (const Weight& weight : weights) {
    if (weight.device() != weights[0].device())
      throw value_error("weight {} is on {} but weight 0 is on {}", parts.size(), weight.device(), weights[0].device());
    parts.push_back(source_of(weight));
  }
  const WeightSource whole = (interleave ? interleaved : joined)(std::move(parts));
  return packed_on(*weights[0].packed().device, whole);
}

}  // namespace bitlathe
