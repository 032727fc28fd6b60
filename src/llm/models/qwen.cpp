// Qwen2 and Qwen2.5, whose q, k and v have biases; and Qwen3, which norms each query and key instead.
#include "llm/config.hpp"

namespace bitlathe::llm {
namespace {

constexpr std::string_view qwen_keys = "use_sliding_window sliding_window max_window_layers layer_types";

void configure_qwen(Config& config, const checkpoints::Settings& settings, const checkpoints::Audit& audit) {
  use_one_rope(config, settings, audit);
  const bool has_window = settings["use_sliding_window"].flag(false) && settings["sliding_window"];
  set_windows(config, settings,
              [&](std::int64_t layer) { return has_window && layer >= settings["max_window_layers"].integer(); });
}

void configure_qwen2(Config& config, const checkpoints::Settings& settings, const checkpoints::Audit& audit) {
  configure_qwen(config, settings, audit);
  config.has_qkv_bias = true;
  config.has_output_bias = false;
}

void configure_qwen3(Config& config, const checkpoints::Settings& settings, const checkpoints::Audit& audit) {
  configure_qwen(config, settings, audit);
  config.names.qk_norms = {"self_attn.q_norm", "self_attn.k_norm"};
}

}  // namespace

const Architecture qwen2{"qwen2",
                         R"({"hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
                             "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28})",
                         qwen_keys, configure_qwen2};

const Architecture qwen3{"qwen3",
                         R"({"hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
                             "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28,
                             "head_dim": 128})",
                         qwen_keys, configure_qwen3};

}  // namespace bitlathe::llm
