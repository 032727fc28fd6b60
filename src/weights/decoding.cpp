#include "weights/decoding.hpp"

#include "runtime/arrays.hpp"
#include "weights/residency.hpp"

namespace bitlathe {

Request dequantize_request_for(const PackedWeight& weight, DType out, std::optional<DType> ids) {
  const bool on_cpu = weight.facts.target.family == Family::cpu;
  return dequantize_request(on_cpu ? lang::Constants{} : scheme_constants(weight.scheme, weight.packing, ".fixed"), out,
                            ids);
}

void add_dequantize(LaunchList& list, const PackedWeight& weight, const PackedWeight::Expert& arrays,
                    const std::optional<ArrayView>& ids, const ArrayView& out) {
  list.add(weight.kernel(dequantize_request_for, out.dtype, dtype_of(ids)), weight.fields(arrays),
           weight.scheme_arguments(), weight.columns, ids, Argument::output(out), weight.rows());
}

LaunchList dequantize_launches(const Weight& w, const ArrayView& out) {
  const PackedWeight& weight = w.packed();
  const ArrayView lines = reshaped(out, {weight.matrices() * weight.rows(), weight.scheme.columns});
  return while_resident(w, [&weight, lines](LaunchList& list) {
    if (!weight.has_experts_apart()) return add_dequantize(list, weight, weight.all_experts(), {}, lines);
    list.add([&weight, lines](std::span<const ArrayView> /*none*/, Stream stream) {
      for (std::int64_t expert = 0; expert < weight.matrices(); ++expert) {
        const Hold hold(weight, expert, stream, false);
        LaunchList one;
        add_dequantize(one, weight, weight.expert(expert), {}, slice(lines, expert * weight.rows(), weight.rows()));
        bound_to(*weight.device, std::move(one))(stream);
      }
    });
  });
}

}  // namespace bitlathe
