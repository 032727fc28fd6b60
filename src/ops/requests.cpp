#include "ops/requests.hpp"

#include "base/support/text.hpp"
#include "ops/gated_delta.hpp"
#include "ops/matmul/requests.hpp"

namespace bitlathe {
namespace {

// The kernel is to take these arrays with rows of any length.
Request for_any_rows(Request request, std::initializer_list<std::string_view> arrays) {
  for (const std::string_view array : arrays) request.constants[text("{}.aligned", array)] = false;
  return request;
}

}  // namespace

Request cpu_attention_request(const std::string& name, DType cache) {
  Request request{"attention.cpu", name, {{"keys.dtype", cache}, {"values.dtype", cache}}};
  if (name == "attend") request.constants["result.out.dtype"] = DType::float32;
  return request;
}

Request join_request(DType out) { return {"attention.join", "join", {{"result.out.dtype", out}}}; }

Request convolve_request(DType inputs) {
  return for_any_rows({"attention.gated_delta", "convolve", {{"heads.inputs.dtype", inputs}}}, {"heads.inputs"});
}

Request recur_request(DType inputs, std::int64_t key_width) {
  return {"attention.gated_delta", "recur", {{"heads.inputs.dtype", inputs}, {"key_width", key_width}}};
}

Request cpu_norm_request() {
  return {"norm.rms", "on_cpu", {{"norm.added.dtype", DType::float32}, {"norm.normed.dtype", DType::float32}}};
}

Request gpu_norm_request(DType activations, std::int64_t columns) {
  Request request{
      "norm.rms", "on_gpu", {{"norm.added.dtype", activations}, {"norm.normed.dtype", activations}, {"N", columns}}};
  if (columns % 8 == 0) return request;
  return for_any_rows(request, {"norm.residual", "norm.added", "norm.added_weight", "norm.weight", "norm.normed"});
}

Request gather_rows_request(DType dtype) {
  return for_any_rows({"norm.gather", "gather_rows", {{"source.dtype", dtype}, {"target.dtype", dtype}}},
                      {"source", "target"});
}

Request gate_request(DType gates, DType ups, DType y) {
  return for_any_rows({"matmul.gating", "gate", {{"gates.dtype", gates}, {"ups.dtype", ups}, {"y.dtype", y}}},
                      {"gates", "ups", "y"});
}

Request soft_cap_request() { return for_any_rows({"matmul.gating", "soft_cap"}, {"logits"}); }
Request top_k_request() { return for_any_rows({"moe.top_k", "route"}, {"ids", "weights"}); }
Request assign_slots_request() { return for_any_rows({"moe.cuda_cache", "assign"}, {"ids", "positions"}); }
Request fetch_experts_request() { return {"moe.cuda_cache", "fetch"}; }

Request summarize_request() {
  return for_any_rows({"sampling.choose", "summarize"}, {"choices.logits", "choices.histories"});
}

Request choose_request() {
  return for_any_rows({"sampling.choose", "choose"}, {"choices.logits", "choices.histories"});
}

Request feed_back_request() { return {"sampling.choose", "feed_back"}; }
Request log_probabilities_request() { return {"sampling.log_probabilities", "log_probabilities"}; }

Request mix_request(DType a, DType b, DType out) {
  return for_any_rows({"calibration.algebra", "mix", {{"a.dtype", a}, {"b.dtype", b}, {"out.dtype", out}}},
                      {"a", "b", "rows", "weights", "out"});
}

Request row_dots_request() { return for_any_rows({"calibration.algebra", "row_dots"}, {"a", "b", "dots"}); }

Request divergences_request() {
  return for_any_rows({"calibration.algebra", "divergences"}, {"reference", "logits", "out"});
}

Request product_request(DType operands, bool is_a_aligned) {
  return {"calibration.algebra",
          "add_product",
          {{"a.dtype", operands}, {"b.dtype", operands}, {"a.aligned", is_a_aligned}}};
}

Request factor_panel_request() { return {"calibration.cholesky", "factor_panel"}; }
Request rounding_step_request(const std::string& name) { return {"calibration.rounding", name}; }

std::vector<Request> cpu_requests(const Target& target) {
  std::vector<Request> requests = cpu_matmul_requests(target);
  if (target.has("amx") || target.has("avxvnni")) return requests;  // which add nothing for floats
  for (const DType cache : {DType::int8, DType::float16, DType::float32})
    requests.insert(requests.end(), {cpu_attention_request("rotate", cache), cpu_attention_request("attend", cache)});
  requests.insert(requests.end(),
                  {join_request(DType::float32), cpu_norm_request(), gather_rows_request(DType::float32),
                   gate_request(DType::float32, DType::float32, DType::float32), soft_cap_request(), top_k_request(),
                   convolve_request(DType::float32), recur_request(DType::float32, widest_delta_head),
                   summarize_request(), choose_request(), log_probabilities_request()});
  requests.insert(requests.end(), {mix_request(DType::float32, DType::float32, DType::float32), row_dots_request(),
                                   divergences_request(), product_request(DType::float32, false),
                                   factor_panel_request(), rounding_step_request("choose_units"),
                                   rounding_step_request("choose_grids"), rounding_step_request("round_panel")});
  if (target.features.empty()) requests.push_back(feed_back_request());
  return requests;
}

}  // namespace bitlathe
