#include "ops/matmul/requests.hpp"

#include <utility>

#include "base/types/dtype.hpp"

namespace bitlathe {

namespace {

constexpr std::array widths{1, 2, 3, 4, 5, 6, 7, 8, 16};

// Whether every scale, times a power of two that brings it into range, is a number of type `x`.
bool has_short_scales(const Scheme& scheme, DType x) {
  const DType scales = scheme.tables[scale_table].value_or(x);
  return !has_early_global_scale(scheme) && scales != DType::float32 && (scales != DType::float16 || x == scales);
}

}  // namespace

Request read_request(bool on_gpu) { return {"matmul.read", on_gpu ? "read_on_gpu" : "read_on_cpu"}; }

Request cpu_prepare_request(DType x, DType prepared, std::int64_t step) {
  return {"matmul.cpu.activations", "prepare", {{"x.dtype", x}, {"prepared.dtype", prepared}, {"step", step}}};
}

Request cpu_gemv_request(const CpuForm& form, int bits, CpuDecoder decoder) {
  return {"matmul.cpu.gemv",
          "gemv",
          {{"x.dtype", form.x},
           {"form.step", form.step},
           {"form.digits", form.digits},
           {"form.bits", bits},
           {"form.decoder", static_cast<int>(decoder)}}};
}

Request cpu_gemm_request(const CpuForm& form) {
  return {"matmul.cpu.gemm",
          "gemm",
          {{"x.dtype", form.x}, {"form.step", form.step}, {"form.digits", form.digits}, {"form.tokens", form.tokens}}};
}

Request cpu_dense_request() { return {"matmul.cpu.dense", "dense"}; }

Request cpu_narrow_request(DType y) { return {"matmul.cpu.activations", "narrow", {{"y.dtype", y}}}; }

std::vector<Request> cpu_requests(const Target& target) {
  if (target.has("amx")) {
    return {cpu_prepare_request(DType::bfloat16, DType::bfloat16, 32), cpu_gemm_request(bfloat16_tiles),
            cpu_gemm_request(byte_tiles)};
  }
  std::vector<Request> requests{read_request(false), cpu_dense_request(), cpu_gemm_request({})};
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    requests.insert(requests.end(),
                    {cpu_prepare_request(dtype, DType::float32, 16), cpu_prepare_request(dtype, DType::int8, 16),
                     cpu_prepare_request(dtype, DType::int8, 32), cpu_narrow_request(dtype)});
  }
  for (const CpuDecoder decoder : {CpuDecoder::float16, CpuDecoder::bfloat16})
    requests.push_back(cpu_gemv_request({}, 16, decoder));
  for (int bits = 1; bits <= 8; ++bits) {
    requests.push_back(cpu_gemv_request({}, bits, CpuDecoder::integer));
    requests.push_back(cpu_gemv_request({}, bits, bits <= 4 ? CpuDecoder::short_table : CpuDecoder::floating));
  }
  for (const std::int64_t step : {16, 32}) {
    for (int bits = 1; bits <= 8; ++bits)
      requests.push_back(cpu_gemv_request({DType::int8, step, digits_of(target, bits)}, bits, CpuDecoder::integer));
    for (int digits = 1; digits <= digits_of(target, 8); ++digits) {
      requests.push_back(cpu_gemm_request({DType::int8, step, digits}));
      for (int bits = 1; bits <= 4; ++bits)
        requests.push_back(cpu_gemv_request({DType::int8, step, digits}, bits, CpuDecoder::short_table));
    }
  }
  if (!target.features.empty()) return requests;  // the rest gain nothing from vectors
  for (const int bits : widths)
    requests.insert(requests.end(), {packing_request("pack", bits), packing_request("unpack", bits)});
  return requests;
}

lang::Constants::value_type optional_tensor(const std::string& name, std::optional<DType> dtype) {
  if (dtype) return {name + ".dtype", *dtype};
  return {name, {}};
}

lang::Constants output_constants(const GpuOperands& operands) {
  return {{"y.dtype", operands.y}, optional_tensor("bias", operands.bias)};
}

Request add_terms_request(const GpuOperands& operands) {
  return {"matmul.staging", "add_terms", output_constants(operands)};
}

Request gpu_matmul_request(const Scheme& scheme, const Packing& packing, bool finite, const GpuPlan& plan,
                           const GpuOperands& operands) {
  const char* kernel =
      std::array{"gemv_cp_async", "gemm_cp_async", "gemm_wgmma", "gemv_tma", "gemm_mfma"}.at(plan.kernel);
  lang::Constants constants{{"x.dtype", operands.x},
                            {"scheme.decoder", decoder_of(scheme.format, finite, operands.x)},
                            {"scheme.term", operands.term ? lang::Constant(*operands.term) : lang::Constant()},
                            {"scheme.short_sums", packing.has_short_sums()},
                            {"scheme.float_zeros", has_float_zeros(scheme)},
                            {"scheme.short_scales", has_short_scales(scheme, operands.x)},
                            {"scheme.early_global", has_early_global_scale(scheme)},
                            {"scheme.late_global", scheme.has_global_scale && !has_early_global_scale(scheme)},
                            {"plan.kernel", std::string(kernel)},
                            {"plan.chunked", plan.kernel == GpuPlan::gemm_wgmma && operands.chunked_y},
                            {"plan.tokens", plan.tokens},
                            {"plan.warps_n", plan.warps_n},
                            {"plan.warps_k", plan.warps_k},
                            {"plan.row_tiles", plan.row_tiles},
                            {"plan.warp_k_tiles", plan.warp_k_tiles},
                            {"plan.split", plan.split},
                            {"plan.stages", plan.stages},
                            {"plan.resident", plan.resident}};
  constants.merge(scale_block_constants(scheme, packing));
  constants.merge(
      output_constants(plan.has_split_k_pass() ? GpuOperands{operands.x, std::nullopt, DType::float32} : operands));
  if (!operands.scaled_x) constants["x_scales"] = {};
  if (plan.kernel == GpuPlan::gemm_mfma) return {"matmul.portable.mfma", "multiply", std::move(constants)};
  if (plan.has_ring()) return {"matmul.cuda.tma", "matmul_tma", std::move(constants)};
  return {"matmul.cuda.cp_async", kernel, std::move(constants)};
}

Request gpu_experts_request(const Scheme& scheme, const Packing& packing, bool finite, const GpuPlan& plan,
                            const GpuOperands& operands, std::optional<DType> ids) {
  lang::Constants constants = gpu_matmul_request(scheme, packing, finite, plan, operands).constants;
  constants.erase("x_scales");
  constants.merge(ids ? lang::Constants{{"ids.dtype", *ids}, {"order", {}}, {"expert_blocks", {}}}
                      : lang::Constants{{"ids", {}}});
  return {"moe.cuda_matmul", plan.has_ring() ? "experts_tma" : "experts_cp_async", std::move(constants)};
}

Request portable_matmul_request(const Scheme& scheme, const Packing& packing, int tokens, int parts) {
  lang::Constants constants = gpu_dequantize_request(scheme, packing, DType::float32).constants;
  constants.erase("out.dtype");
  constants.merge(lang::Constants{{"tokens", tokens}, {"parts", parts}});
  return {"matmul.portable.fma", "multiply", std::move(constants)};
}

}  // namespace bitlathe
