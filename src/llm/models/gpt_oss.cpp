// gpt-oss. Attention has sinks, every other layer has a window, and the experts have biases and a clamped gate.
#include <nlohmann/json.hpp>

#include "llm/config.hpp"

namespace bitlathe::llm {
namespace {

void configure_gpt_oss(Config& config, const checkpoints::Settings& settings, const checkpoints::Audit& audit) {
  const checkpoints::Settings usual = settings.with_value(
      {{"rope_type", "yarn"}, {"factor", 32}, {"truncate", false}, {"original_max_position_embeddings", 4096}});
  config.ropes = {rope_table(settings["rope_scaling"].otherwise(settings["rope_parameters"]).otherwise(usual), settings,
                             positive(settings["rope_theta"]), config.layers[0].head_width, audit)};
  set_windows(config, settings, [](std::int64_t layer) { return layer % 2 == 0; });
  use_experts(config, settings["num_experts"].otherwise(settings["num_local_experts"]), settings["num_experts_per_tok"],
              settings["intermediate_size"]);
  config.activation = "swiglu_oai";
  config.experts.are_interleaved = config.has_sinks = config.has_mlp_bias = config.overflows_float16 = true;
  config.names.router = "mlp.router";
}

}  // namespace

const Architecture gpt_oss{
    "gpt_oss",
    R"({"hidden_act": "silu", "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "num_key_value_heads": 8,
        "head_dim": 64, "rope_theta": 150000, "sliding_window": 128, "attention_bias": true, "num_local_experts": 128,
        "num_experts_per_tok": 4})",
    "sliding_window layer_types num_experts num_local_experts num_experts_per_tok experts_per_token "
    "initial_context_length swiglu_limit=7|7.0 swiglu_alpha=1.702",
    configure_gpt_oss};

}  // namespace bitlathe::llm
