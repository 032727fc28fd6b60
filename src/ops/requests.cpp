#include "ops/requests.hpp"

#include <utility>

#include "types/dtype.hpp"

namespace bitlathe {

std::int32_t table_kind(const Scheme& scheme, Table table) {
  const std::optional<DType> dtype = scheme.tables[table];
  return dtype ? static_cast<std::int32_t>(*dtype) : -1;
}

Request packing_request(std::string name, int bits) { return {"packing", std::move(name), {{"bits", bits}}}; }

Request read_request(Family family) { return {"read", family == Family::cuda ? "read_on_gpu" : "read_on_cpu"}; }

Request cpu_prepare_request(DType x, DType prepared, std::int64_t step) {
  return {"cpu_activations", "prepare", {{"x.dtype", x}, {"prepared.dtype", prepared}, {"step", step}}};
}

Request cpu_matmul_request(int bits, DType prepared, std::int64_t step, std::int64_t tokens) {
  return {"cpu_matmul", "matmul", {{"bits", bits}, {"x.dtype", prepared}, {"step", step}, {"block_tokens", tokens}}};
}

Request cpu_narrow_request(DType y) { return {"cpu_activations", "narrow", {{"y.dtype", y}}}; }

std::vector<Request> cpu_requests(const Target& target) {
  std::vector<Request> requests{read_request(Family::cpu)};
  for (const DType prepared : {DType::float32, DType::int8}) {
    for (const std::int64_t step : {16, 32}) {
      for (const DType x : {DType::float32, DType::float16, DType::bfloat16})
        requests.push_back(cpu_prepare_request(x, prepared, step));
      for (int bits = 1; bits <= 8; ++bits) {
        requests.push_back(cpu_matmul_request(bits, prepared, step, 1));
        requests.push_back(cpu_matmul_request(bits, prepared, step, cpu_block_tokens));
      }
    }
  }
  if (!target.features.empty()) return requests;  // the rest gain nothing from vectors
  for (int bits = 1; bits <= 8; ++bits)
    requests.insert(requests.end(), {packing_request("pack", bits), packing_request("unpack", bits)});
  requests.insert(requests.end(), {cpu_narrow_request(DType::float16), cpu_narrow_request(DType::bfloat16)});
  return requests;
}

bool has_short_scales(const Scheme& scheme, DType x) {
  const DType scales = scheme.tables[scale_table].value_or(x);
  return !scheme.has_global_scale && scales != DType::float32 && (scales != DType::float16 || x == scales);
}

Request gpu_matmul_request(const Scheme& scheme, const Packing& packing, const GpuPlan& plan, const GpuOperands& operands) {
  constexpr std::array kernels{"few_tokens", "many_tokens", "warpgroups"};
  const auto& [x, bias, y, chunked_y] = operands;
  return {plan.kernel == GpuPlan::warpgroups ? "hopper_matmul" : "gpu_matmul",
          kernels.at(plan.kernel),
          {{"x.dtype", x},
           {"y.dtype", y},
           {bias ? "bias.dtype" : "bias", bias ? lang::Constant(*bias) : lang::Constant()},
           {"scheme.short_scales", has_short_scales(scheme, x)},
           {"plan.chunked", chunked_y},
           {"plan.resident", plan.resident},
           {"plan.batch", plan.warps_k},
           {"scheme.bits", scheme.format.bits},
           {"scheme.bias", scheme.format.bias},
           {"scheme.span", packing.span},
           {"scheme.record_size", packing.record_size},
           {"scheme.scales", table_kind(scheme, scale_table)},
           {"scheme.zeros", table_kind(scheme, zero_table)},
           {"scheme.offsets", table_kind(scheme, offset_table)},
           {"scheme.zeros_start", packing.table_starts[zero_table]},
           {"scheme.offsets_start", packing.table_starts[offset_table]},
           {"scheme.float_zeros", is_float(scheme.tables[zero_table].value_or(DType::uint8))},
           {"scheme.has_global_scale", scheme.has_global_scale},
           {"plan.tokens", plan.tokens},
           {"plan.warps_n", plan.warps_n},
           {"plan.warps_k", plan.warps_k},
           {"plan.row_tiles", plan.row_tiles},
           {"plan.split", plan.split},
           {"plan.stages", plan.stages}}};
}

}  // namespace bitlathe
