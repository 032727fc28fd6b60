// Llama, which SmolLM and SmolLM2 are too; Mistral, which adds a window; Mixtral, which adds experts to that; and
// SmolLM3, where some layers do not rotate.
#include "base/support/error.hpp"
#include "llm/config.hpp"

namespace bitlathe::llm {
namespace {

void configure_mistral(Config& config, const checkpoints::Settings& settings, const checkpoints::Audit& audit) {
  use_one_rope(config, settings, audit);
  set_windows(config, settings, [&](std::int64_t /*layer*/) { return static_cast<bool>(settings["sliding_window"]); });
}

void configure_mixtral(Config& config, const checkpoints::Settings& settings, const checkpoints::Audit& audit) {
  configure_mistral(config, settings, audit);
  use_experts(config, settings["num_local_experts"], settings["num_experts_per_tok"], settings["intermediate_size"]);
}

void configure_smollm3(Config& config, const checkpoints::Settings& settings, const checkpoints::Audit& audit) {
  use_one_rope(config, settings, audit);
  config.ropes.push_back({config.ropes[0].pairs, std::vector<float>(config.ropes[0].frequencies.size())});
  const std::vector<checkpoints::Settings> rotates = settings["no_rope_layers"].items();  // 1 where it does
  if (!rotates.empty() && rotates.size() != config.layers.size())
    throw settings["no_rope_layers"].refusal(text("there are {} layers", config.layers.size()));
  for (std::int64_t i = 0; i < std::ssize(config.layers); ++i) {
    if (rotates.empty() ? (i + 1) % count_in(settings["no_rope_layer_interval"]) == 0 : rotates[i].integer() == 0)
      config.layers[i].rope = 1;
  }
  const bool has_window = settings["use_sliding_window"].flag(false) && settings["sliding_window"];
  set_windows(config, settings, [&](std::int64_t layer) { return has_window && config.layers[layer].rope == 1; });
}

}  // namespace

const Architecture llama{"llama", R"({"hidden_act": "silu", "max_position_embeddings": 2048, "rms_norm_eps": 1e-6})",
                         "", use_one_rope};

const Architecture mistral{"mistral",
                           R"({"hidden_act": "silu", "max_position_embeddings": 131072, "rms_norm_eps": 1e-6,
                               "num_key_value_heads": 8, "sliding_window": 4096})",
                           "sliding_window layer_types", configure_mistral};

const Architecture mixtral{"mixtral",
                           R"({"hidden_act": "silu", "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
                               "num_key_value_heads": 8, "rope_theta": 1e6, "num_local_experts": 8,
                               "num_experts_per_tok": 2})",
                           "sliding_window num_local_experts num_experts_per_tok", configure_mixtral};

const Architecture smollm3{"smollm3",
                           R"({"hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
                               "num_key_value_heads": 4, "rope_theta": 2e6, "no_rope_layer_interval": 4,
                               "tie_word_embeddings": true})",
                           "no_rope_layers no_rope_layer_interval *sliding_window max_window_layers layer_types",
                           configure_smollm3};

}  // namespace bitlathe::llm
