#include "ops/matmul/requests.hpp"

#include <utility>

#include "base/support/text.hpp"
#include "base/types/dtype.hpp"

namespace bitlathe {

namespace {

constexpr std::array widths{1, 2, 3, 4, 5, 6, 7, 8, 16};

// Whether every scale, times a power of two that brings it into range, is a number of type `x`.
bool has_short_scales(const Scheme& scheme, DType x) {
  const DType scales = scheme.tables[scale_table].value_or(x);
  return !has_early_global_scale(scheme) && !scheme.sub_scales && scales != DType::float32 &&
         (scales != DType::float16 || x == scales);
}

// A CPU's kernels are ready for every epilogue.
lang::Constants float32_epilogue() {
  lang::Constants constants;
  for (const char* array : {"y", "bias", "residual", "norm_weight", "normed"})
    constants[text("epilogue.{}.dtype", array)] = DType::float32;
  return constants;
}

Request cpu_matmul_request(const std::string& name, const CpuForm& form) {
  lang::Constants constants{{"x.dtype", form.x},
                            {"form.step", form.step},
                            {"form.digits", form.digits},
                            {"form.tokens", form.tokens},
                            {"form.tabulated", form.tabulated}};
  constants.merge(float32_epilogue());
  return {"matmul.cpu." + name, name, std::move(constants)};
}

}  // namespace

Request read_request(bool on_gpu) { return {"matmul.read", on_gpu ? "read_on_gpu" : "read_on_cpu"}; }

Request cpu_prepare_request(DType x, DType prepared, std::int64_t step) {
  return {"matmul.cpu.activations", "prepare", {{"x.dtype", x}, {"prepared.dtype", prepared}, {"step", step}}};
}

Request cpu_tabulate_request() { return {"matmul.cpu.activations", "tabulate"}; }
Request cpu_gemv_request(const CpuForm& form) { return cpu_matmul_request("gemv", form); }
Request cpu_gemm_request(const CpuForm& form) { return cpu_matmul_request("gemm", form); }
Request cpu_dense_request() { return {"matmul.cpu.dense", "dense", float32_epilogue()}; }

Request cpu_convert_request(DType source, DType target) {
  return {"matmul.cpu.activations", "convert", {{"source.dtype", source}, {"target.dtype", target}}};
}

Request add_squares_request() {
  return {"matmul.staging", "add_squares", {{"squares.aligned", false}, {"totals.aligned", false}}};
}

std::vector<Request> cpu_matmul_requests(const Target& target) {
  if (target.has("amx")) {
    return {cpu_prepare_request(DType::bfloat16, DType::bfloat16, 32), cpu_gemm_request(bfloat16_tiles),
            cpu_gemm_request(byte_tiles)};
  }
  std::vector<Request> requests{read_request(false), cpu_dense_request(), cpu_gemv_request({}), cpu_gemm_request({})};
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    requests.insert(requests.end(),
                    {cpu_prepare_request(dtype, DType::float32, 16), cpu_prepare_request(dtype, DType::int8, 16),
                     cpu_prepare_request(dtype, DType::int8, 32), cpu_convert_request(DType::float32, dtype)});
    if (dtype != DType::float32) requests.push_back(cpu_convert_request(dtype, DType::float32));
  }
  for (const std::int64_t step : {16, 32}) {
    for (int digits = 1; digits <= digits_of(target, 8, step); ++digits)
      requests.insert(requests.end(),
                      {cpu_gemv_request({DType::int8, step, digits}), cpu_gemm_request({DType::int8, step, digits})});
  }
  if (target.has("avx512")) requests.insert(requests.end(), {cpu_tabulate_request(), cpu_gemv_request(in_tables)});
  if (!target.features.empty()) return requests;  // the rest gain nothing from vectors
  requests.push_back(add_squares_request());
  for (const std::optional<DType> ids : {std::optional<DType>(), {DType::int32}, {DType::int64}})
    requests.push_back(dequantize_request({}, DType::float32, ids));
  for (const int bits : widths)
    requests.insert(requests.end(), {packing_request("pack", bits), packing_request("unpack", bits)});
  return requests;
}

lang::Constants constants_of(const EpilogueForm& epilogue) {
  lang::Constants constants{{"epilogue.y.dtype", epilogue.y},
                            optional_tensor("epilogue.bias", epilogue.bias),
                            optional_tensor("epilogue.residual", epilogue.residual),
                            optional_tensor("epilogue.norm_weight", epilogue.norm_weight),
                            optional_tensor("epilogue.normed", epilogue.normed),
                            {"epilogue.activation.fixed", epilogue.activation},
                            {"epilogue.gated.fixed", epilogue.gated}};
  if (!epilogue.normed) constants["epilogue.squares"] = {};
  if (!epilogue.has_x_scales) constants["epilogue.x_scales"] = {};
  if (!epilogue.has_x_squares) constants["epilogue.x_squares"] = {};
  return constants;
}

bool rounds_scales(const Scheme& scheme, const GpuOperands& operands) {
  const bool is_fine_enough = operands.x == DType::float16 || (operands.x == DType::bfloat16 && !is_shifted(scheme));
  return operands.requantized || (operands.in_precision_of_x && scheme.sub_scales && is_fine_enough);
}

Request add_parts_request(const EpilogueForm& epilogue) {
  return {"matmul.staging", "add_parts", constants_of(epilogue)};
}

Request gpu_matmul_request(const Scheme& scheme, const Packing& packing, bool finite, const GpuPlan& plan,
                           const GpuOperands& operands) {
  const std::string kernel = name_of_kernel(plan.kernel);
  const bool by_quarters = sums_by_quarters(plan.tokens, packing, operands.batch_invariant);
  lang::Constants constants{
      {"x.dtype", operands.x},
      {"scheme.decoder", decoder_of(scheme.format, finite, operands.x)},
      {"scheme.term", operands.term ? lang::Constant(*operands.term) : lang::Constant()},
      {"scheme.short_sums", packing.has_short_sums()},
      {"scheme.float_zeros", has_float_zeros(scheme)},
      {"scheme.short_scales", has_short_scales(scheme, operands.x)},
      {"scheme.rounded_scales", plan.kernel == GpuPlan::gemm_wgmma && rounds_scales(scheme, operands)},
      {"scheme.requantized", operands.requantized},
      {"scheme.early_global", has_early_global_scale(scheme)},
      {"scheme.late_global", scheme.has_global_scale && !has_early_global_scale(scheme)},
      {"plan.kernel", kernel},
      {"plan.chunked", plan.kernel == GpuPlan::gemm_wgmma && operands.chunked_y},
      {"plan.by_quarters", by_quarters},
      {"plan.batch_invariant", operands.batch_invariant},
      {"plan.longest_row", longest_row(plan, packing)},
      {"plan.tokens", plan.tokens},
      {"plan.warps_n", plan.warps_n},
      {"plan.warps_k", plan.warps_k},
      {"plan.row_tiles", plan.row_tiles},
      {"plan.warp_k_tiles", plan.warp_k_tiles},
      {"plan.split", plan.split},
      {"plan.stages", plan.stages},
      {"plan.resident", plan.resident}};
  constants.merge(scheme_constants(scheme, packing));
  constants.merge(constants_of(plan.has_split_k_pass() ? EpilogueForm{} : operands.epilogue));
  if (plan.kernel == GpuPlan::gemm_mfma) return {"matmul.portable.mfma", "multiply", std::move(constants)};
  if (plan.has_ring() && plan.kernel != GpuPlan::gemv_gather) constants["columns"] = {};
  if (plan.has_ring()) return {"matmul.cuda.tma", "matmul_tma", std::move(constants)};
  return {"matmul.cuda.cp_async", kernel, std::move(constants)};
}

Request gpu_experts_request(const Scheme& scheme, const Packing& packing, bool finite, const GpuPlan& plan,
                            const GpuOperands& operands, std::optional<DType> ids) {
  lang::Constants constants = gpu_matmul_request(scheme, packing, finite, plan, operands).constants;
  constants.merge(
      ids ? lang::Constants{{"routing.ids.dtype", *ids}, {"routing.order", {}}, {"routing.expert_blocks", {}}}
          : lang::Constants{{"routing.ids", {}}});
  constants.erase("columns");
  constants["routing.slots.aligned"] = false;
  return {"moe.cuda_matmul", plan.has_ring() ? "experts_tma" : "experts_cp_async", std::move(constants)};
}

Request portable_matmul_request(const Scheme& scheme, const Packing& packing, int tokens, int parts,
                                const EpilogueForm& epilogue) {
  lang::Constants constants = scheme_constants(scheme, packing);
  constants.merge(lang::Constants{{"scheme.decoder", decoder_of(scheme.format, true, DType::float32)},
                                  {"scheme.has_global", scheme.has_global_scale},
                                  {"tokens", tokens},
                                  {"parts", parts}});
  constants.merge(constants_of(epilogue));
  return {"matmul.portable.fma", "multiply", std::move(constants)};
}

}  // namespace bitlathe
