#include "llm/config.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/support/error.hpp"
#include "ops/moe/top_k.hpp"

namespace bitlathe::llm {
namespace {

using checkpoints::Settings;

constexpr std::array architectures{&llama,   &mistral,     &mixtral, &smollm3, &qwen2,  &qwen3,          &qwen3_moe,
                                   &qwen3_5, &qwen3_5_moe, &phi3,    &gemma3,  &gemma4, &gemma4_unified, &gpt_oss};

constexpr std::string_view applied_keys =
    "model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "head_dim hidden_act max_position_embeddings original_max_position_embeddings rms_norm_eps tie_word_embeddings "
    "rope_theta rope_scaling rope_parameters attention_bias mlp_bias dtype torch_dtype quantization_config "
    "compression_config";

// They tell of a model's origin, its training, or how transformers is to run it and decode with it.
constexpr std::string_view harmless_keys =
    "_* architectures auto_map *_version transformers.js_config transformers_weights unsloth_* quantization "
    "name_or_path model_name is_llama_config *_token_id *_token_index *dropout *_pdrop initializer_range loss_type "
    "pretraining_tp use_cache cache_implementation attn_implementation gradient_checkpointing use_flash_attn* use_fast "
    "output_attentions output_hidden_states output_scores output_past return_dict num_logits_to_keep torchscript "
    "use_bfloat16 chunk_size_feed_forward id2label label2id problem_type is_decoder tokenizer_* finetuning_task "
    "task_specific_params max_sequence_length model_max_length seq_length max_window_layers max_length min_length "
    "do_sample temperature top_k top_p min_p typical_p *_penalty num_beams "
    "num_beam_groups num_return_sequences *no_repeat_ngram_size partial_rotary_factor=1 "
    "suppress_tokens output_router_logits router_aux_loss_coef router_jitter_noise";

// Of a model that also sees or hears, for those parts.
constexpr std::string_view outer_keys =
    "text_config vision_* audio_* video_* image_* mm_tokens_per_image language_model_only";

// Those that an architecture with no windows may have, as they hide nothing.
std::string idle_window_keys(const Settings& settings) {
  const std::vector<Settings> types = settings["layer_types"].items();
  const bool are_full =
      std::ranges::all_of(types, [](const Settings& type) { return type.json() == "full_attention"; });
  const bool is_wide = settings["sliding_window"].integer(0) >= settings["max_position_embeddings"].integer(no_window);
  return text("{} {}", are_full ? "layer_types" : "", is_wide ? "sliding_window" : "");
}

const Architecture& architecture_of(const Settings& type) {
  const std::string name = type.word();
  for (const Architecture* known : architectures) {
    if (name == known->model_type || (name == known->outer_type && !name.empty())) return *known;
  }
  throw type.refusal("the engine runs only " +
                     join(architectures, ", ", [](const Architecture* known) { return known->model_type; }));
}

std::string activation_of(const Settings& setting) {
  const std::string name = setting.one_of({"silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu", "relu2"});
  return name == "swish" ? "silu" : name.starts_with("gelu_") ? "gelu_tanh" : name;
}

Config common_config(const Settings& settings) {
  Config config;
  config.vocabulary = count_in(settings["vocab_size"]);
  config.hidden = count_in(settings["hidden_size"], 1 << 16);
  config.context = count_in(settings["max_position_embeddings"], no_window);
  config.query_heads = count_in(settings["num_attention_heads"], 1024);
  const LayerConfig layer{
      head_width_in(settings["head_dim"], config.hidden / config.query_heads),
      key_heads_in(settings["num_key_value_heads"].otherwise(settings["num_attention_heads"]), config),
      count_in(settings["intermediate_size"])};
  config.layers.assign(count_in(settings["num_hidden_layers"], 1024), layer);
  config.attention_scale = 1 / std::sqrt(static_cast<double>(layer.head_width));
  config.activation = activation_of(settings["hidden_activation"].otherwise(settings["hidden_act"]));
  config.epsilon = positive(settings["rms_norm_eps"]);
  config.ties_embedding = settings["tie_word_embeddings"].flag(false);
  config.has_qkv_bias = config.has_output_bias = settings["attention_bias"].flag(false);
  config.has_mlp_bias = settings["mlp_bias"].flag(false);
  if (!settings["is_causal"].flag(true)) throw settings["is_causal"].refusal("the engine runs only causal models");
  return config;
}

}  // namespace

std::int64_t Config::recurrent_layers() const { return std::ranges::count(layers, true, &LayerConfig::is_recurrent); }

std::int64_t Config::projected_width(const LayerConfig& layer) const {
  if (layer.is_recurrent) return delta_heads.inputs();
  return (query_heads * (gates_attention ? 2 : 1) + (layer.has_cache() ? 2 * layer.key_heads : 0)) * layer.head_width;
}

std::int64_t Config::mixed_width(const LayerConfig& layer) const {
  return layer.is_recurrent ? delta_heads.outputs() : query_heads * layer.head_width;
}

double positive(const Settings& setting, std::optional<double> if_absent) {
  if (!setting && if_absent) return *if_absent;
  if (setting.number() <= 0) throw setting.refusal("it must be positive");
  return setting.number();
}

std::int64_t count_in(const Settings& setting, std::int64_t most) {
  if (setting.integer() < 1 || setting.integer() > most) throw setting.refusal(text("it must be from 1 to {}", most));
  return setting.integer();
}

std::int64_t head_width_in(const Settings& setting, std::int64_t if_absent) {
  const std::int64_t width = setting.integer(if_absent);
  if (width >= 16 && width % 16 == 0 && width <= widest_head) return width;
  throw setting.refusal(
      text("a head then has {} columns, and must have a multiple of 16 up to {}", width, widest_head));
}

std::int64_t key_heads_in(const Settings& setting, const Config& config) {
  if (config.query_heads % count_in(setting) == 0) return setting.integer();
  throw setting.refusal(text("it must divide the {} heads", config.query_heads));
}

void use_one_rope(Config& config, const Settings& settings, const checkpoints::Audit& audit) {
  config.ropes = {rope_table(settings["rope_scaling"].otherwise(settings["rope_parameters"]), settings,
                             positive(settings["rope_theta"], 10'000), config.layers[0].head_width, audit,
                             config.may_rotate_part)};
}

void use_experts(Config& config, const Settings& count, const Settings& top_k, const Settings& intermediate) {
  config.experts.count = count_in(count, most_routed_experts);
  config.experts.top_k = count_in(top_k, std::min<std::int64_t>(config.experts.count, 64));
  config.experts.intermediate = count_in(intermediate);
  for (LayerConfig& layer : config.layers) std::tie(layer.has_experts, layer.intermediate) = std::pair(true, 0);
}

std::vector<bool> layers_of_type(const Config& config, const Settings& settings, std::string_view type,
                                 const std::function<bool(std::int64_t)>& has_type) {
  const std::vector<Settings> types = settings["layer_types"].items();
  if (!types.empty() && types.size() != config.layers.size())
    throw settings["layer_types"].refusal(text("there are {} layers", config.layers.size()));
  std::vector<bool> found;
  for (std::int64_t i = 0; i < std::ssize(config.layers); ++i)
    found.push_back(types.empty() ? has_type(i) : types[i].one_of({"full_attention", type}) == type);
  return found;
}

void set_windows(Config& config, const Settings& settings, const std::function<bool(std::int64_t)>& slides) {
  for (std::size_t i = 0; const bool has_window : layers_of_type(config, settings, "sliding_attention", slides))
    config.layers[i++].window = has_window ? count_in(settings["sliding_window"], no_window - 1) : no_window;
}

// Of a model that also sees images, only the text model is read.
Config read_config(const Settings& whole, const checkpoints::Audit& audit) {
  const Architecture& architecture = architecture_of(whole["model_type"]);
  const bool is_nested = whole["model_type"].word() == architecture.outer_type;
  const Settings given = is_nested ? whole["text_config"] : whole;
  audit.check_keys(
      given, text("{} {} is_causal {} {}", applied_keys, architecture.keys, idle_window_keys(given), harmless_keys));
  if (is_nested) audit.check_keys(whole, text("{} {} {}", applied_keys, outer_keys, harmless_keys));
  nlohmann::json merged = nlohmann::json::parse(architecture.defaults);
  if (whole["tie_word_embeddings"]) merged["tie_word_embeddings"] = whole["tie_word_embeddings"].json();
  if (given) merged.update(given.json());
  const Settings settings = given.with_value(std::move(merged));
  Config config = common_config(settings);
  architecture.configure(config, settings, audit);
  for (const RopeTable& rope : config.ropes)
    config.context = std::clamp(rope.stretched_context, config.context, no_window);
  return config;
}

}  // namespace bitlathe::llm
