#include "llm/config.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/support/error.hpp"

namespace bitlathe::llm {
namespace {

using checkpoints::Settings;

constexpr std::array architectures{&llama, &mistral, &smollm3, &qwen2, &qwen3, &phi3, &gemma3};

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
    "num_beam_groups num_return_sequences *no_repeat_ngram_size partial_rotary_factor=1";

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
  const auto* found = std::ranges::find(architectures, name, &Architecture::model_type);
  if (found != architectures.end()) return **found;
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
  config.intermediate = count_in(settings["intermediate_size"]);
  config.layers.resize(count_in(settings["num_hidden_layers"], 1024));
  config.context = count_in(settings["max_position_embeddings"], no_window);
  config.query_heads = count_in(settings["num_attention_heads"], 1024);
  config.key_heads = count_in(settings["num_key_value_heads"].otherwise(settings["num_attention_heads"]));
  if (config.query_heads % config.key_heads != 0)
    throw settings["num_key_value_heads"].refusal(text("it must divide the {} heads", config.query_heads));
  config.head_width = settings["head_dim"].integer(config.hidden / config.query_heads);
  if (config.head_width < 16 || config.head_width % 16 != 0 || config.head_width > widest_head) {
    throw settings["head_dim"].refusal(
        text("a head then has {} columns, and must have a multiple of 16 up to {}", config.head_width, widest_head));
  }
  config.attention_scale = 1 / std::sqrt(static_cast<double>(config.head_width));
  config.activation = activation_of(settings["hidden_activation"].otherwise(settings["hidden_act"]));
  config.epsilon = positive(settings["rms_norm_eps"]);
  config.ties_embedding = settings["tie_word_embeddings"].flag(false);
  config.has_qkv_bias = config.has_output_bias = settings["attention_bias"].flag(false);
  config.has_mlp_bias = settings["mlp_bias"].flag(false);
  if (!settings["is_causal"].flag(true)) throw settings["is_causal"].refusal("the engine runs only causal models");
  return config;
}

}  // namespace

double positive(const Settings& setting, std::optional<double> if_absent) {
  if (!setting && if_absent) return *if_absent;
  if (setting.number() <= 0) throw setting.refusal("it must be positive");
  return setting.number();
}

std::int64_t count_in(const Settings& setting, std::int64_t most) {
  if (setting.integer() < 1 || setting.integer() > most) throw setting.refusal(text("it must be from 1 to {}", most));
  return setting.integer();
}

void use_one_rope(Config& config, const Settings& settings, const checkpoints::Audit& audit) {
  config.ropes = {rope_table(settings["rope_scaling"].otherwise(settings["rope_parameters"]), settings,
                             positive(settings["rope_theta"], 10'000), config.head_width, audit,
                             config.may_rotate_part)};
}

void set_windows(Config& config, const Settings& settings, const std::function<bool(std::int64_t)>& slides) {
  const std::vector<Settings> types = settings["layer_types"].items();
  if (!types.empty() && types.size() != config.layers.size())
    throw settings["layer_types"].refusal(text("there are {} layers", config.layers.size()));
  for (std::int64_t i = 0; i < std::ssize(config.layers); ++i) {
    if (types.empty() ? slides(i) : types[i].one_of({"full_attention", "sliding_attention"}) != "full_attention")
      config.layers[i].window = count_in(settings["sliding_window"], no_window - 1);
  }
}

// Of a model that also sees images, such as the larger Gemma 3, only the text model is read.
Config read_config(const Settings& whole, const checkpoints::Audit& audit) {
  const bool is_nested = whole["model_type"].word() == "gemma3";
  const Architecture& architecture = is_nested ? gemma3 : architecture_of(whole["model_type"]);
  const Settings given = is_nested ? whole["text_config"] : whole;
  audit.check_keys(
      given, text("{} {} is_causal {} {}", applied_keys, architecture.keys, idle_window_keys(given), harmless_keys));
  if (is_nested)
    audit.check_keys(whole, text("{} text_config vision_config mm_tokens_per_image {}", applied_keys, harmless_keys));
  nlohmann::json merged = nlohmann::json::parse(architecture.defaults);
  if (given) merged.update(given.json());
  const Settings settings = given.with_value(std::move(merged));
  Config config = common_config(settings);
  architecture.configure(config, settings, audit);
  for (const RopeTable& rope : config.ropes)
    config.context = std::clamp(rope.stretched_context, config.context, no_window);
  return config;
}

}  // namespace bitlathe::llm
