#include "llm/loader.hpp"

#include <algorithm>
#include <cmath>

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"
#include "base/types/rounding.hpp"

namespace bitlathe::llm {
namespace {

// A model that also sees images has its text model under another name.
std::string prefix_in(const TensorReader& tensors) {
  for (const char* prefix : {"language_model.model.", "model.language_model.", ""}) {
    if (tensors.has(text("{}embed_tokens", prefix))) return prefix;
  }
  return "model.";
}

// A projection for each count of rows. With only one name, they are stored as one matrix.
std::vector<Projection> named(const std::string& at, const std::vector<std::string>& names, const Shape& rows,
                              bool needs_bias) {
  std::vector<Projection> projections;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (i < names.size()) projections.push_back({at + names[i], 0, needs_bias});
    projections.back().rows += rows[i];
  }
  return projections;
}

// Reads the vectors at once, and lists the matrices.
class DecoderLoader {
 public:
  DecoderLoader(Decoder& model, TensorReader& tensors, LinearJobs& jobs)
      : config_(model.config),
        names_(model.config.names),
        tensors_(tensors),
        jobs_(jobs),
        is_on_gpu_(model.facts->target.family != Family::cpu) {
    const std::string prefix = prefix_in(tensors);
    jobs.add_kept(model.embedding, {{{prefix + "embed_tokens", config_.vocabulary}}, config_.hidden});
    if (config_.layer_input_width > 0) add_layer_embeddings(model.layer_embeddings, prefix);
    model.layers.resize(config_.layers.size());
    for (std::size_t i = 0; i < model.layers.size(); ++i) {
      jobs.set_layer(i);
      add_layer(model.layers[i], config_.layers[i], text("{}layers.{}.", prefix, i));
    }
    jobs.set_layer(std::nullopt);
    model.final_norm = norm(prefix + "norm");
    const std::string head = tensors.has("language_model.lm_head") ? "language_model.lm_head" : "lm_head";
    if (tensors.has(head) || !config_.ties_embedding)
      jobs.add_kept(model.head, {{{head, config_.vocabulary}}, config_.hidden});
    for (const RopeTable& rope : config_.ropes) model.frequencies.push_back(frequencies_of(rope));
  }

  // The parts for images, sound and multi-token prediction are not read.
  std::vector<std::string> unused{
      "*vision*", "visual.*", "*audio*", "*multi_modal_projector.*", "mtp.*", "*rotary_emb.inv_freq"};

 private:
  void add_layer(Layer& layer, const LayerConfig& sizes, const std::string& at) {
    layer.attention_norm = norm(at + names_.attention_norm);
    sizes.is_recurrent ? add_delta(layer, at + "linear_attn.") : add_attention(layer, sizes, at);
    if (!names_.after_attention_norm.empty())
      layer.after_attention_norm = norm_weight(at + names_.after_attention_norm);
    layer.mlp_norm = norm(at + names_.mlp_norm);
    if (sizes.intermediate > 0) add_mlp(layer.mlp, sizes.intermediate, at);
    if (sizes.has_experts) add_experts(layer.experts, at);
    if (!names_.after_mlp_norm.empty()) layer.after_mlp_norm = norm_weight(at + names_.after_mlp_norm);
    if (const std::int64_t width = config_.layer_input_width; width > 0) {
      jobs_.add(layer.input.gate, {{{at + "per_layer_input_gate", width}}, config_.hidden});
      jobs_.add(layer.input.projection, {{{at + "per_layer_projection", config_.hidden}}, width});
      layer.input.after_norm = norm_weight(at + "post_per_layer_input_norm");
    }
    if (config_.scales_layers) layer.scale = tensors_.floats(at + "layer_scalar", {1})[0];
  }

  // If the down projection has act-order, a GPU would need a kernel to gather its x. The gate and the up projection
  // give their outputs in that order instead.
  void add_mlp(Mlp& mlp, std::int64_t width, const std::string& at) {
    std::vector<Projection> gate_up = named(at, names_.gate_up, Shape(2, width), config_.has_mlp_bias);
    LinearSource down{{{at + names_.down, config_.hidden, config_.has_mlp_bias}}, width};
    if (const Shape order = is_on_gpu_ ? tensors_.columns_by_group(at + names_.down) : Shape();
        std::ssize(order) == width) {
      down.column_order = order;
      for (Projection& projection : gate_up)
        projection.order = [=](std::int64_t row) { return row - row % width + order[row % width]; };
    }
    jobs_.add(mlp.gate_up, {gate_up, config_.hidden, true});
    jobs_.add(mlp.down, down);
  }

  // Stored, each head of queries is followed by its gates. Here all the gates come first.
  void add_attention(Layer& layer, const LayerConfig& sizes, const std::string& at) {
    const std::int64_t width = sizes.head_width;
    const std::int64_t queries = config_.query_heads * width;
    Shape rows{config_.gates_attention ? 2 * queries : queries};
    if (sizes.has_cache()) {
      rows.resize(3, sizes.key_heads * width);
    } else {
      unused.push_back(at + "self_attn.[kv]_*");
    }
    std::vector<Projection> projections = named(at, names_.qkv, rows, config_.has_qkv_bias);
    if (sizes.has_cache() && !sizes.projects_values) projections[2] = projections[1];
    if (config_.gates_attention) {
      projections[0].order = [=](std::int64_t row) {
        return (2 * (row % queries / width) + (row < queries ? 1 : 0)) * width + row % width;
      };
    }
    jobs_.add(layer.projection, {projections, config_.hidden});
    jobs_.add(layer.output, {{{at + names_.output, config_.hidden, config_.has_output_bias}}, queries});

    std::vector<float> norms;
    for (const std::string& name : std::span(names_.qk_norms).first(std::min(names_.qk_norms.size(), rows.size())))
      std::ranges::copy(norm_weights(at + name, width), std::back_inserter(norms));
    if (config_.norms_values) norms.resize(3 * width, 1);
    if (!norms.empty()) layer.head_norms = tensors_.placed(norms, {std::ssize(norms) / width, width});
    if (config_.has_sinks) {
      layer.sinks =
          tensors_.placed(tensors_.floats(at + "self_attn.sinks", {config_.query_heads}), {config_.query_heads, 1});
    }
  }

  void add_delta(Layer& layer, const std::string& at) {
    const DeltaHeads& heads = config_.delta_heads;
    const std::int64_t channels = heads.channels();
    jobs_.add(layer.projection, {named(at, {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"},
                                       {channels, heads.outputs(), heads.value_heads, heads.value_heads}, false),
                                 config_.hidden});
    jobs_.add(layer.output, {{{at + "out_proj", config_.hidden}}, heads.outputs()});

    const std::vector<float> by_channel = tensors_.floats(at + "conv1d.weight", {channels, 1, convolution_taps});
    std::vector<float> taps(by_channel.size());
    for (std::int64_t i = 0; i < std::ssize(taps); ++i)
      taps[i] = by_channel[i % channels * convolution_taps + i / channels];
    std::vector<float> decays = tensors_.floats(at + "A_log", {heads.value_heads});
    for (float& rate : decays) rate = std::exp(rate);
    std::ranges::copy(tensors_.floats(at + "dt_bias", {heads.value_heads}), std::back_inserter(decays));
    layer.delta = {tensors_.placed(taps, {convolution_taps, channels}), tensors_.placed(decays, {2, heads.value_heads}),
                   vector(at + "norm.weight", heads.value_width)};
  }

  // Of gate, up and down; or of gate and up together, and down.
  [[nodiscard]] std::vector<std::string> names_of_experts(const std::string& at) const {
    if (tensors_.has(at + "gate_up_proj")) return {"gate_up_proj", "down_proj"};
    if (tensors_.has(at + "gate_proj")) return {"gate_proj", "up_proj", "down_proj"};
    if (tensors_.has(at + "0.w1") || tensors_.has(at + "0.w2")) return {"{}.w1", "{}.w3", "{}.w2"};
    return {"{}.gate_proj", "{}.up_proj", "{}.down_proj"};
  }

  void add_experts(Experts& experts, const std::string& at) {
    const ExpertsConfig& sizes = config_.experts;
    const bool is_mixtrals = tensors_.has(at + "block_sparse_moe.gate");
    std::vector<Projection> router{
        {at + (is_mixtrals ? "block_sparse_moe.gate" : names_.router), sizes.count, config_.has_mlp_bias}};
    if (sizes.beside == ExpertsConfig::Beside::gated) router.push_back({at + "mlp.shared_expert_gate", 1});
    jobs_.add_kept(experts.router, {router, config_.hidden});

    const std::string within = at + (is_mixtrals ? "block_sparse_moe.experts" : names_.experts) + ".";
    std::vector<std::string> names = names_of_experts(within);
    const Projection down{within + names.back(), config_.hidden, config_.has_mlp_bias};
    names.pop_back();
    jobs_.add_experts(experts.stacks,
                      {named(within, names, Shape(2, sizes.intermediate), config_.has_mlp_bias), config_.hidden,
                       names.size() > 1 || !sizes.are_interleaved, sizes.count, sizes.are_interleaved},
                      {{down}, sizes.intermediate, false, sizes.count, sizes.are_interleaved});

    if (sizes.beside != ExpertsConfig::Beside::normed) return;
    experts.scales = vector(at + "router.per_expert_scale", sizes.count);
    experts.router_norm = vector(at + "router.scale", config_.hidden, 1 / std::sqrt(config_.hidden));
    experts.norm = norm_weight(at + "pre_feedforward_layernorm_2");
    experts.after_norm = norm_weight(at + "post_feedforward_layernorm_2");
    experts.after_dense_norm = norm_weight(at + "post_feedforward_layernorm_1");
  }

  // The table's rows count sqrt(width) times, so the norm's weights are divided by that.
  void add_layer_embeddings(LayerEmbeddings& embeddings, const std::string& prefix) {
    const std::int64_t width = config_.layer_input_width;
    const std::int64_t all = std::ssize(config_.layers) * width;
    jobs_.add_kept(embeddings.table, {{{prefix + "embed_tokens_per_layer", config_.vocabulary}}, all});
    jobs_.add_kept(embeddings.projection, {{{prefix + "per_layer_model_projection", all}}, config_.hidden});
    embeddings.norm = vector(prefix + "per_layer_projection_norm.weight", width, 1 / std::sqrt(width));
  }

  Array vector(const std::string& name, std::int64_t count, double factor = 1) {
    std::vector<float> values = tensors_.floats(name, {count});
    for (float& value : values) value = static_cast<float>(value * factor);
    return tensors_.placed(values, {count});
  }

  std::vector<float> norm_weights(const std::string& module, std::int64_t count) {
    std::vector<float> weights = tensors_.floats(module + ".weight", {count});
    for (float& weight : weights) weight += config_.norm_offset;
    return weights;
  }

  Array norm_weight(const std::string& module) {
    return tensors_.placed(norm_weights(module, config_.hidden), {config_.hidden});
  }

  Norm norm(const std::string& module) {
    std::vector<float> weights = norm_weights(module, config_.hidden);
    Norm norm{tensors_.placed(weights, {config_.hidden}), {}};
    const int exponent = std::ilogb(std::clamp(largest_magnitude(weights), 0x1p-20F, 0x1p20F));
    norm.scale = std::ldexp(1.0, -exponent - 3);
    for (float& weight : weights) weight *= static_cast<float>(norm.scale);
    norm.scaled = tensors_.placed(weights, {1, config_.hidden});
    return norm;
  }

  // GGUF gives Llama 3's scaling as a tensor of divisors.
  Array frequencies_of(RopeTable rope) {
    if (tensors_.has("rope_freqs")) {
      const std::vector<float> divisors = tensors_.floats("rope_freqs.weight", {rope.pairs});
      for (std::size_t i = 0; i < rope.frequencies.size(); ++i) rope.frequencies[i] /= divisors[i % divisors.size()];
    }
    return tensors_.placed(rope.frequencies, {std::ssize(rope.frequencies) / rope.pairs, rope.pairs});
  }

  // NOLINTBEGIN(*-avoid-const-or-ref-data-members): it lives for one call
  const Config& config_;
  const TensorNames& names_;
  TensorReader& tensors_;
  LinearJobs& jobs_;
  // NOLINTEND(*-avoid-const-or-ref-data-members)
  bool is_on_gpu_;
};

// A GPU's 16-bit type is the checkpoint's own, which its scales have too.
void choose_types(Decoder& model, const checkpoints::Checkpoint& checkpoint, std::string_view given) {
  const std::string name = normalized(given);
  const Target& target = model.facts->target;
  const bool on_cpu = target.family == Family::cpu;
  if (name == "float32" || (name == "auto" && !on_cpu && !target.has("warps"))) {
    model.cache = DType::float32;
  } else if (on_cpu && (name == "auto" || name == "int8")) {
    model.rounding = Activations::int8;
  } else if (target.has("warps") && (name == "auto" || name == "int8" || name == "float16" || name == "bfloat16")) {
    const std::string stated = checkpoint.config["dtype"].otherwise(checkpoint.config["torch_dtype"]).word();
    const bool has_bfloat16 = stated == "bfloat16" || std::ranges::any_of(checkpoint.entries, [](const auto& named) {
                                const ArrayView& view = named.second.array.view;
                                return view.dtype == DType::bfloat16 && view.shape.size() == 2;
                              });
    const bool is_bfloat16 =
        name == "bfloat16" || (name != "float16" && (has_bfloat16 || model.config.overflows_float16));
    if (name == "int8") model.rounding = Activations::int8;
    model.activations = model.cache = is_bfloat16 ? DType::bfloat16 : DType::float16;
  } else {
    throw value_error("activations is '{}', but on {} it must be {}'auto' or None", given, model.facts->name,
                      on_cpu                ? "'int8', "
                      : target.has("warps") ? "'float16', 'bfloat16', 'int8', "
                                            : "");
  }
}

}  // namespace

ListedDecoder::ListedDecoder(const checkpoints::Checkpoint& checkpoint, const LLMOptions& options,
                             const Device::Facts& facts, Device* device)
    : tensors(checkpoint.entries, facts, device), jobs(tensors, options) {
  const checkpoints::Audit audit(options.ignore);
  model.facts = &facts;
  model.batch_invariant = options.batch_invariant;
  model.config = read_config(checkpoint.config, audit);
  choose_types(model, checkpoint, options.activations);
  if (options.kv_cache) {
    if (normalized(*options.kv_cache) != "int8")
      throw value_error("kv_cache is '{}', but must be 'int8' or None", *options.kv_cache);
    model.cache = DType::int8;
  }
  if (options.draft && model.config.recurrent_layers() > 0) {
    throw value_error(
        "a model with gated delta layers can neither take nor make drafts, as its state cannot be taken back; leave "
        "out `draft`");
  }
  unused = DecoderLoader(model, tensors, jobs).unused;
}

Decoder load_decoder(const checkpoints::Checkpoint& checkpoint, const LLMOptions& options, const Device::Facts& facts,
                     Device* device) {
  ListedDecoder listed(checkpoint, options, facts, device);
  Decoder& model = listed.model;
  model.expert_cache = listed.jobs.load(device);
  if (model.head.parts.empty()) model.head = model.embedding;
  listed.tensors.check_all_read(listed.unused, checkpoints::Audit(options.ignore));
  return std::move(model);
}

}  // namespace bitlathe::llm
