// The kernels of attention, norms, gating, routing, sampling and calibration, by what they are compiled for.
#pragma once

#include <vector>

#include "runtime/request.hpp"

namespace bitlathe {

Request cpu_attention_request(const std::string& name, DType cache);
Request join_request(DType out);
Request convolve_request(DType inputs);
Request recur_request(DType inputs, std::int64_t key_width);

Request cpu_norm_request();
Request gpu_norm_request(DType activations, std::int64_t columns);
Request gather_rows_request(DType dtype);
Request gate_request(DType gates, DType ups, DType y);
Request soft_cap_request();
Request top_k_request();
Request assign_slots_request();
Request fetch_experts_request();

Request summarize_request();
Request choose_request();
Request feed_back_request();
Request log_probabilities_request();

Request mix_request(DType a, DType b, DType out);
Request row_dots_request();
Request divergences_request();
Request product_request(DType operands, bool is_a_aligned);
Request factor_panel_request();
Request rounding_step_request(const std::string& name);

// All that the CPU can be asked for, the matmuls too, so that the build can compile it ahead of time.
std::vector<Request> cpu_requests(const Target& target);

}  // namespace bitlathe
