// The keys are those that each writer's config class has had. A key that no reader applies is here only if it tells how
// the weights were found, which layers were left out, which kernel the writer runs, or how it rounds activations.
#include "checkpoints/quantization_config.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/support/error.hpp"

namespace bitlathe::checkpoints {
namespace {

constexpr int own_folder_version = 2;  // version 1 has no quantization_config

constexpr std::string_view common_keys =
    "quant_method modules_to_not_convert ignored_layers ignore exclude_modules dequantize provider "
    "quant_library transformers_version attention_input_activations ";

// GPTQModel writes these for every method.
constexpr std::string_view gptqmodel_keys =
    "method bits group_size desc_act sym lm_head pack_dtype=int32 meta activation ";

// AutoGPTQ, GPTQModel, Optimum, transformers and AutoRound.
constexpr std::string_view integer_keys =
    "dynamic static_groups act_group_aware damp_percent damp_auto_increment true_sequential mse pack_impl "
    "model_name_or_path model_file_base_name dataset tokenizer batch_size pad_token_id model_seqlen max_input_length "
    "block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize cache_block_outputs backend "
    "use_cuda_fp16 use_exllama disable_exllama disable_exllamav2 exllama_config "
    "autoround_version iters nsamples n_samples seqlen train_bs lr minmax_lr amp gradient_accumulate_steps "
    "enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input low_gpu_mem_usage data_type=int "
    "scale_dtype quant_block_list to_quant_block_names regex_config supported_types act_bits act_data_type act_dynamic "
    "act_group_size act_sym static_attention_* static_kv_* ";

// Of each entry of compressed-tensors' config_groups, which ModelOpt writes too, and of its weights.
constexpr std::string_view group_keys = "targets format weights input_activations output_activations";
constexpr std::string_view weights_keys =
    "num_bits type symmetric strategy group_size block_structure actorder observer observer_kwargs scale_dtype "
    "zp_dtype";

void check_gptq(const Settings& config, const Audit& audit) {
  config["checkpoint_format"].otherwise(config["format"]).one_of({"gptq", "gptq_v2", "gptq_p"}, "gptq");
  config["pack_dtype"].one_of({"int32"}, "int32");
  if (config["is_marlin_format"].flag(false)) throw config["is_marlin_format"].refusal("that is not supported");
  for (const Settings& layers : config["dynamic"].items())
    audit.check_keys(layers, text("{}{}", gptqmodel_keys, integer_keys));
}

void check_awq(const Settings& config, const Audit& /*audit*/) {
  config["version"].otherwise(config["format"]).otherwise(config["checkpoint_format"]).one_of({"gemm"}, "gemm");
  if (config["backend"].word().starts_with("llm")) throw config["backend"].refusal("that layout is not supported");
}

void check_auto_round(const Settings& config, const Audit& audit) {
  for (const Settings& layers : config["extra_config"].items())
    audit.check_keys(layers, text("{}{}", gptqmodel_keys, integer_keys));
}

// Its tensors are those of another method.
Quantization auto_round_as_packed(const Settings& config) {
  const std::string packing = config["packing_format"].one_of(
      {"auto_round", "auto_round:gptqmodel", "auto_round:auto_gptq", "auto_round:auto_awq"});
  if (packing.ends_with("awq")) return {config, "awq"};
  nlohmann::json settings = config.json();
  settings["checkpoint_format"] = packing.ends_with("auto_gptq") ? "gptq" : "gptq_v2";
  return {config.with_value(std::move(settings)), "gptq"};
}

void check_groups(const Settings& config, const Audit& audit) {
  for (const Settings& group : config["config_groups"].items()) {
    audit.check_keys(group, group_keys);
    audit.check_keys(group["weights"], weights_keys);
  }
}

void check_compressed_tensors(const Settings& config, const Audit& audit) {
  const std::initializer_list<std::string_view> formats{
      "pack-quantized",       "float-quantized",      "int-quantized",   "naive-quantized", "nvfp4-pack-quantized",
      "mxfp4-pack-quantized", "mxfp6-pack-quantized", "mxfp8-quantized", "mixed-precision"};
  for (const Settings& group : config["config_groups"].items()) {
    if (group["weights"]) group["format"].otherwise(config["format"]).one_of(formats);
  }
  config["sparsity_config"]["format"].one_of({"dense"}, "dense");
  for (const Settings& scheme : config["transform_config"]["config_groups"].items()) {
    audit.check_keys(scheme, "type apply randomize requires_grad head_dim precision");
    for (const Settings& use : scheme["apply"].items()) audit.check_keys(use, "targets location inverse ignore");
  }
  audit.check_keys(config["sparsity_config"],
                   "format targets ignore global_sparsity sparsity_structure registry_requires_subclass");
  audit.check_keys(config["transform_config"], "config_groups");
  check_groups(config, audit);
}

void check_modelopt(const Settings& config, const Audit& audit) {
  config["quant_algo"].one_of({"nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token", "mixed_precision"});
  for (const Settings& layer : config["quantized_layers"].items())
    audit.check_keys(layer, "quant_algo=nvfp4|w4a16_nvfp4|fp8|fp8_per_channel_per_token group_size");
  check_groups(config, audit);
}

void check_bitnet(const Settings& config, const Audit& /*audit*/) {
  config["quantization_mode"].one_of({"offline"}, "offline");
}

void check_mlx(const Settings& config, const Audit& audit) {
  for (const Settings& layer : config.items()) {
    if (layer.is_object()) audit.check_keys(layer, "bits group_size mode");
  }
}

void check_quark(const Settings& config, const Audit& audit) {
  audit.check_keys(config["export"], "pack_method weight_format=real_quantized kv_cache_group min_kv_scale");
  for (const Settings& algorithm : config["algo_config"].items())
    algorithm["name"].one_of({"awq", "gptq", "gptaq", "qronos", "smooth", "autosmoothquant"});
  std::vector<Settings> all{config["global_quant_config"]};
  for (const char* key : {"layer_quant_config", "layer_type_quant_config"})
    std::ranges::copy(config[key].items(), std::back_inserter(all));
  for (const Settings& layers : all) {
    audit.check_keys(layers, "weight input_tensors output_tensors target_device");
    for (const Settings& stage :
         layers["weight"].is_object() ? std::vector{layers["weight"]} : layers["weight"].items()) {
      audit.check_keys(
          stage,
          "dtype qscheme ch_axis group_size block_size symmetric scale_format scale_type is_scale_quant "
          "zero_point_type=int32 observer_cls round_method scale_calculation_mode max_input_numel enable_buffer_reuse");
    }
  }
}

void check_own(const Settings& config, const Audit& /*audit*/) {
  if (config["version"].integer(own_folder_version) != own_folder_version)
    throw config["version"].refusal(text("this release reads folders up to version {}", own_folder_version));
}

struct Method {
  std::string_view name;
  std::array<std::string_view, 3> keys;
  void (*check)(const Settings&, const Audit&) = nullptr;
  std::array<const char*, 2> files = {};  // that may have its settings too
};

constexpr std::array<Method, 14> methods{{
    {"gptq",
     {"checkpoint_format format rotation=hadamard|random", gptqmodel_keys, integer_keys},
     check_gptq,
     {"quantize_config.json"}},
    {"awq",
     {"version format checkpoint_format w_bit q_group_size zero_point do_fuse fuse_max_seq_len modules_to_fuse",
      gptqmodel_keys, integer_keys},
     check_awq,
     {"quantize_config.json", "quant_config.json"}},
    {"auto-round",
     {"packing_format extra_config block_name_to_quantize", gptqmodel_keys, integer_keys},
     check_auto_round},
    {"compressed-tensors",
     {"format config_groups kv_cache_scheme quantization_status global_compression_ratio version "
      "sparsity_config "
      "transform_config run_compressed use_optimized_inference"},
     check_compressed_tensors},
    {"modelopt",
     {"quant_algo group_size config_groups quantized_layers producer kv_cache_*"},
     check_modelopt,
     {"hf_quant_config.json"}},
    {"bitsandbytes",
     {"load_in_[48]bit _load_in_[48]bit llm_int8_threshold llm_int8_skip_modules llm_int8_enable_fp32_cpu_offload "
      "llm_int8_has_fp16_weight bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_compute_dtype "
      "bnb_4bit_quant_storage"}},
    {"mxfp4", {}},
    {"fp8",
     {"weight_block_size weight_scale_semantics weight_scale_method activation_scheme kv_cache_scheme "
      "modules_to_convert "
      "weight_per_tensor act_per_tensor fmt=e4m3|e5m2 scale_fmt=float|ue8m0 expert_dtype=fp8 "
      "format=fp8|float8_e4m3fn|float8_e5m2 checkpoint_format=fp8|float8_e4m3fn|float8_e5m2 data_type=fp|fp8",
      gptqmodel_keys, integer_keys},
     nullptr,
     {"quantize_config.json"}},
    {"fbgemm_fp8", {"activation_scale_ub"}},
    {"bitnet", {"linear_class quantization_mode rms_norm_eps"}, check_bitnet},
    {"mlx", {"bits group_size mode *.* lm_head"}, check_mlx},
    {"quark",
     {"global_quant_config layer_quant_config layer_type_quant_config algo_config exclude export quant_mode version "
      "kv_cache_quant_config kv_cache_post_rope softmax_quant_spec"},
     check_quark},
    {"torchao", {"quant_type quant_type_kwargs include_input_output_embeddings untie_embedding_weights"}},
    {own_method, {"version"}, check_own},
}};

const Method& method_of(const Settings& config) {
  const char* implied = config["quant_algo"]                               ? "modelopt"
                        : config["w_bit"]                                  ? "awq"
                        : config["desc_act"] || config["sym"]              ? "gptq"
                        : config["load_in_4bit"] || config["load_in_8bit"] ? "bitsandbytes"
                        : config["bits"] && config["group_size"]           ? "mlx"
                                                                           : "";
  const auto* found = std::ranges::find(methods, config["quant_method"].word(implied), &Method::name);
  if (found != methods.end()) return *found;
  throw config["quant_method"].refusal("bitlathe supports only " + join(methods, ", ", std::mem_fn(&Method::name)));
}

Settings side_file(const std::filesystem::path& folder, std::string_view name) {
  const Settings all = Settings::read_if_there(folder / name);
  return name == "hf_quant_config.json" ? all["quantization"] : all;
}

}  // namespace

Quantization quantization_of(const Settings& config, const std::filesystem::path& folder, const Audit& audit) {
  Settings found = config["quantization_config"]
                       .otherwise(config["text_config"]["quantization_config"])
                       .otherwise(config["compression_config"])
                       .otherwise(config["quantization"].is_object() ? config["quantization"] : Settings());
  for (const char* name : {"quantize_config.json", "quant_config.json", "hf_quant_config.json"}) {
    if (!found) found = side_file(folder, name);
  }
  if (!found) return {};
  const Method& method = method_of(found);
  const std::string known = text("{}{}", common_keys, join(method.keys, " ", std::identity()));
  std::vector<Settings> all{found};
  if (const Settings inner = config["text_config"]["quantization_config"]) audit.check_keys(inner, known);
  if (method.name == "modelopt")
    audit.check_keys(Settings::read_if_there(folder / "hf_quant_config.json"), "producer quantization " + known);
  for (const char* name : method.files) {
    if (const Settings beside = name != nullptr ? side_file(folder, name) : Settings()) all.push_back(beside);
  }
  for (const Settings& settings : all) {
    if (method.check != nullptr) method.check(settings, audit);
    audit.check_keys(settings, known);
  }
  if (method.name == "auto-round") return auto_round_as_packed(found);
  // transformers once left out GPTQ's format, which the file beside it still has.
  const auto has_format = [](const Settings& settings) { return settings["checkpoint_format"] || settings["format"]; };
  const bool prefers_side_file = method.name == "gptq" && !has_format(found) && has_format(all.back());
  const auto has_rotation = [](const Settings& settings) {
    return settings["rotation"].is_string() && !settings["rotation"].word().empty();
  };
  const auto rotated = method.name == "gptq" ? std::ranges::find_if(all, has_rotation) : all.end();
  return {prefers_side_file ? all.back() : found, std::string(method.name),
          rotated != all.end() ? (*rotated)["rotation"] : Settings()};
}

// transformers skips a quant_method that it does not know, and fills the layers at random. But it stops at a name for
// the weights that is no file's, and quotes it.
Settings own_folder_settings() {
  return {{{"quantization_config", {{"quant_method", own_method}, {"version", own_folder_version}}},
           {"transformers_weights", "these weights are bitlathe's; open the folder with bitlathe.nn.from_pretrained"}},
          "the settings of our own folders"};
}

}  // namespace bitlathe::checkpoints
