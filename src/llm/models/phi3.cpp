// Phi-3 and Phi-4, which store q, k and v as one matrix, and gate and up as another.
#include "llm/config.hpp"

namespace bitlathe::llm {
namespace {

void configure_phi3(Config& config, const checkpoints::Settings& settings, const checkpoints::Audit& audit) {
  config.may_rotate_part = true;
  use_one_rope(config, settings, audit);
  set_windows(config, settings, [&](std::int64_t /*layer*/) { return static_cast<bool>(settings["sliding_window"]); });
  config.names.qkv = {"self_attn.qkv_proj"};
  config.names.gate_up = {"mlp.gate_up_proj"};
}

}  // namespace

const Architecture phi3{"phi3",
                        R"({"hidden_act": "silu", "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
                            "original_max_position_embeddings": 4096})",
                        "sliding_window partial_rotary_factor full_attn_mod=1 interpolate_factor=1", configure_phi3};

}  // namespace bitlathe::llm
