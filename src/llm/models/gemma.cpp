// Gemma 3 and 4. Each branch has a norm after it too, and most layers have a window and a rotation of their own. In
// Gemma 4 the other layers have wider heads, the last layers may have no cache, and each may have an embedding.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/support/error.hpp"
#include "llm/config.hpp"

namespace bitlathe::llm {
namespace {

using checkpoints::Settings;

void configure_gemma(Config& config) {
  for (LayerConfig& layer : config.layers) layer.rope = layer.window != no_window ? 1 : 0;
  config.embedding_scale = std::sqrt(static_cast<double>(config.hidden));
  config.overflows_float16 = true;
  config.names.qk_norms = {"self_attn.q_norm", "self_attn.k_norm"};
  config.names.after_attention_norm = "post_attention_layernorm";
  config.names.mlp_norm = "pre_feedforward_layernorm";
  config.names.after_mlp_norm = "post_feedforward_layernorm";
}

void configure_gemma3(Config& config, const Settings& settings, const checkpoints::Audit& audit) {
  const Settings ropes = settings["rope_parameters"];
  audit.check_keys(ropes, "full_attention sliding_attention");
  config.ropes = {rope_table(settings["rope_scaling"].otherwise(ropes["full_attention"]), settings,
                             positive(ropes["full_attention"]["rope_theta"].otherwise(settings["rope_theta"])),
                             config.layers[0].head_width, audit),
                  rope_table(ropes["sliding_attention"], settings, positive(settings["rope_local_base_freq"]),
                             config.layers[0].head_width, audit)};
  set_windows(config, settings,
              [&](std::int64_t layer) { return (layer + 1) % count_in(settings["sliding_window_pattern"]) != 0; });
  configure_gemma(config);
  config.attention_scale = 1 / std::sqrt(positive(settings["query_pre_attn_scalar"]));
  config.norm_offset = 1;
}

constexpr std::string_view gemma4_keys =
    "hidden_activation sliding_window layer_types final_logit_softcapping use_bidirectional_attention=vision "
    "global_head_dim num_global_key_value_heads per_layer_config attention_k_eq_v num_kv_shared_layers "
    "use_double_wide_mlp hidden_size_per_layer_input vocab_size_per_layer_input enable_moe_block num_experts "
    "top_k_experts moe_intermediate_size expert_intermediate_size";

// Older files give the layers of full attention their sizes together, and newer ones each layer its own.
void size_heads(Config& config, const Settings& settings, const checkpoints::Audit& audit) {
  const bool has_one_projection = settings["attention_k_eq_v"].flag(false);
  for (LayerConfig& layer : config.layers) {
    if (layer.window != no_window) continue;
    layer.projects_values = !has_one_projection;
    if (settings["per_layer_config"]) continue;
    layer.head_width = head_width_in(settings["global_head_dim"], 512);
    if (has_one_projection && settings["num_global_key_value_heads"])
      layer.key_heads = key_heads_in(settings["num_global_key_value_heads"], config);
  }
  for (const Settings& own : settings["per_layer_config"].items()) {
    audit.check_keys(own, "head_dim num_key_value_heads");
    std::size_t number = 0;
    const std::string& key = own.key();
    if (std::from_chars(key.data(), &key[key.size()], number).ptr != &key[key.size()] || number >= config.layers.size())
      throw own.refusal(text("there are {} layers", config.layers.size()));
    LayerConfig& layer = config.layers[number];
    layer.head_width = head_width_in(own["head_dim"], layer.head_width);
    if (own["num_key_value_heads"]) layer.key_heads = key_heads_in(own["num_key_value_heads"], config);
  }
}

// A layer with no cache reads that of the last earlier one of its type. Each type has one rotation, so its layers must
// have heads of one size.
void share_among_layers(Config& config, const Settings& settings, const checkpoints::Audit& audit) {
  const Settings shared = settings["num_kv_shared_layers"];
  const std::int64_t with_cache = std::ssize(config.layers) - std::max<std::int64_t>(shared.integer(0), 0);
  const Settings ropes = settings["rope_parameters"].otherwise(settings.with_value(nlohmann::json::parse(
      R"({"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}})")));
  audit.check_keys(ropes, "full_attention sliding_attention");
  std::array<std::optional<std::size_t>, 2> last;
  for (std::int64_t i = 0; i < std::ssize(config.layers); ++i) {
    LayerConfig& layer = config.layers[i];
    const LayerConfig& like = config.layers[last.at(layer.rope).value_or(i)];
    if (like.head_width != layer.head_width || like.key_heads != layer.key_heads)
      throw settings["per_layer_config"].refusal("layers of one type must be alike");
    if (i < with_cache) {
      last.at(layer.rope) = i;
      continue;
    }
    layer.reads_cache_of = last.at(layer.rope);
    if (!layer.reads_cache_of) throw shared.refusal(text("layer {} then has no cache of its type to read", i));
    if (settings["use_double_wide_mlp"].flag(false)) layer.intermediate *= 2;
  }
  for (const char* type : {"full_attention", "sliding_attention"}) {
    const std::int64_t width = config.layers[last.at(config.ropes.size()).value_or(0)].head_width;
    config.ropes.push_back(rope_table(ropes[type], settings, 10'000, width, audit));
  }
}

void configure_gemma4(Config& config, const Settings& settings, const checkpoints::Audit& audit) {
  set_windows(config, settings, [](std::int64_t layer) { return (layer + 1) % 6 != 0; });
  config.layers.back().window = no_window;  // whatever layer_types says, as in transformers
  configure_gemma(config);
  config.norms_values = config.scales_layers = true;
  config.attention_scale = 1;
  if (settings["final_logit_softcapping"]) config.logit_cap = positive(settings["final_logit_softcapping"]);
  if (settings["hidden_size_per_layer_input"].integer(0) != 0) {
    config.layer_input_width = count_in(settings["hidden_size_per_layer_input"], 4096);
    if (settings["vocab_size_per_layer_input"].integer(config.vocabulary) != config.vocabulary)
      throw settings["vocab_size_per_layer_input"].refusal(text("there are {} tokens", config.vocabulary));
  }
  if (settings["enable_moe_block"].flag(false)) {
    use_experts(config, settings["num_experts"], settings["top_k_experts"],
                settings["moe_intermediate_size"].otherwise(settings["expert_intermediate_size"]));
    for (LayerConfig& layer : config.layers) layer.intermediate = settings["intermediate_size"].integer();
    config.experts.beside = ExpertsConfig::Beside::normed;
    config.names.router = "router.proj";
    config.names.experts = "experts";
  }
  size_heads(config, settings, audit);
  share_among_layers(config, settings, audit);
}

}  // namespace

const Architecture gemma3{
    "gemma3_text",
    R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "tie_word_embeddings": true, "rope_theta": 1e6,
        "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6})",
    "hidden_activation rope_local_base_freq query_pre_attn_scalar sliding_window sliding_window_pattern layer_types",
    configure_gemma3, "gemma3"};

const Architecture gemma4{
    "gemma4_text",
    R"({"hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072, "rms_norm_eps": 1e-6,
        "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": true, "sliding_window": 512,
        "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144})",
    gemma4_keys, configure_gemma4, "gemma4"};

const Architecture gemma4_unified{
    "gemma4_unified_text",
    R"({"hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 262144, "rms_norm_eps": 1e-6,
        "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": true, "sliding_window": 1024})",
    gemma4_keys, configure_gemma4, "gemma4_unified"};

}  // namespace bitlathe::llm
