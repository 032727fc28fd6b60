#include "llm/model.hpp"

#include <malloc.h>

#include <algorithm>
#include <cmath>
#include <thread>

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"
#include "base/types/rounding.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"

namespace bitlathe::llm {
namespace {

// A model that also sees images has its text model under another name.
std::string prefix_in(const TensorReader& tensors) {
  for (const char* prefix : {"language_model.model.", "model.language_model.", ""}) {
    if (tensors.has(text("{}embed_tokens", prefix))) return prefix;
  }
  return "model.";
}

class DecoderLoader {
 public:
  DecoderLoader(Decoder& model, TensorReader& tensors, const LLMOptions& options)
      : model_(&model), config_(&model.config), tensors_(&tensors), options_(&options), prefix_(prefix_in(tensors)) {
    const std::string head = tensors.has("language_model.lm_head") ? "language_model.lm_head" : "lm_head";
    add(model.embedding, {{prefix_ + "embed_tokens", config_->vocabulary}}, config_->hidden, Kind::table);
    if (tensors.has(head) || !config_->ties_embedding)
      add(model.head, {{head, config_->vocabulary}}, config_->hidden, Kind::table);
    model.layers.resize(config_->layers.size());
    for (std::size_t i = 0; i < model.layers.size(); ++i) add_layer(model.layers[i], text("{}layers.{}.", prefix_, i));
    model.final_norm = norm(prefix_ + "norm");
    for (const RopeTable& rope : config_->ropes) add_frequencies(rope);
  }

  [[nodiscard]] std::int64_t total_size() const {
    std::int64_t size = 0;
    for (const Job& job : jobs_) size += job.size;
    return size;
  }

  // The largest come first, so that their bytes from the file are gone before memory fills. Threads take whole
  // matrices, except for those so large that one thread would hold up the rest.
  void load_matrices() {
    std::ranges::stable_sort(jobs_, std::greater(), &Job::size);
    const std::int64_t total = total_size();
    const auto large =
        std::ranges::count_if(jobs_, [&](const Job& job) { return job.size > total / cpu::thread_count() / 4; });
    std::atomic<std::int64_t> done = 0;
    const auto load = [&, caller = std::this_thread::get_id()](const Job& job) {
      *job.target = job.kind == Kind::gated
                        ? tensors_->gated(job.projections, job.columns, options_->weights)
                        : tensors_->joined(job.projections, job.columns,
                                           job.kind == Kind::table ? std::nullopt : options_->weights);
      done += job.size;
      if (options_->progress && std::this_thread::get_id() == caller) options_->progress(done, total);
    };
    std::for_each_n(jobs_.begin(), large, load);
    cpu::parallel_for(std::ssize(jobs_) - large, [&](std::int64_t i) { load(jobs_[large + i]); });
    if (model_->head.parts.empty()) model_->head = model_->embedding;
    if (options_->progress) options_->progress(total, total);
    malloc_trim(0);
  }

 private:
  enum class Kind : std::uint8_t { plain, gated, table };  // a table has a row for each token, and is never rounded

  struct Job {
    Linear* target;
    std::vector<Projection> projections;
    std::int64_t columns;
    Kind kind;
    std::int64_t size = 0;
  };

  void add(Linear& target, std::vector<Projection> projections, std::int64_t columns, Kind kind = Kind::plain) {
    Job& job = jobs_.emplace_back(Job{&target, std::move(projections), columns, kind});
    const int bits = options_->weights && kind != Kind::table ? format_named(*options_->weights).bits : 16;
    for (const Projection& projection : job.projections) job.size += tensors_->packed_size(projection.name, bits);
  }

  // There is a name for each, or one for all.
  static std::vector<Projection> named(const std::string& layer, const std::vector<std::string>& names,
                                       const Shape& rows, bool needs_bias) {
    std::vector<Projection> projections;
    for (std::size_t i = 0; i < rows.size(); ++i) {
      if (i < names.size()) projections.push_back({layer + names[i], 0, needs_bias});
      projections.back().rows += rows[i];
    }
    return projections;
  }

  void add_layer(Layer& layer, const std::string& at) {
    const Config& config = *config_;
    const TensorNames& names = config.names;
    const std::int64_t queries = config.query_heads * config.head_width;
    const std::int64_t keys = config.key_heads * config.head_width;
    add(layer.qkv, named(at, names.qkv, {queries, keys, keys}, config.has_qkv_bias), config.hidden);
    add(layer.output, {{at + names.output, config.hidden, config.has_output_bias}}, queries);
    add(layer.gate_up, named(at, names.gate_up, {config.intermediate, config.intermediate}, config.has_mlp_bias),
        config.hidden, Kind::gated);
    add(layer.down, {{at + names.down, config.hidden, config.has_mlp_bias}}, config.intermediate);
    layer.attention_norm = norm(at + names.attention_norm);
    layer.mlp_norm = norm(at + names.mlp_norm);
    if (!names.after_attention_norm.empty()) layer.after_attention_norm = norm(at + names.after_attention_norm).weight;
    if (!names.after_mlp_norm.empty()) layer.after_mlp_norm = norm(at + names.after_mlp_norm).weight;
    std::vector<float> both;
    for (const std::string& name : names.qk_norms)
      std::ranges::copy(norm_weights(at + name, config.head_width), std::back_inserter(both));
    if (!both.empty()) layer.qk_norms = tensors_->placed(both, {2, config.head_width});
  }

  std::vector<float> norm_weights(const std::string& module, std::int64_t count) {
    std::vector<float> weights = tensors_->floats(module + ".weight", count);
    for (float& weight : weights) weight += config_->norm_offset;
    return weights;
  }

  Norm norm(const std::string& module) {
    std::vector<float> weights = norm_weights(module, config_->hidden);
    Norm norm{tensors_->placed(weights, {config_->hidden}), {}};
    const int exponent = std::ilogb(std::clamp(largest_magnitude(weights), 0x1p-20F, 0x1p20F));
    norm.scale = std::ldexp(1.0, -exponent - 3);
    for (float& weight : weights) weight *= static_cast<float>(norm.scale);
    norm.scaled = tensors_->placed(weights, {1, config_->hidden});
    return norm;
  }

  // GGUF gives Llama 3's scaling as a tensor of divisors.
  void add_frequencies(RopeTable rope) {
    if (tensors_->has("rope_freqs")) {
      const std::vector<float> divisors = tensors_->floats("rope_freqs.weight", rope.pairs);
      for (std::size_t i = 0; i < rope.frequencies.size(); ++i) rope.frequencies[i] /= divisors[i % divisors.size()];
    }
    model_->frequencies.push_back(
        tensors_->placed(rope.frequencies, {std::ssize(rope.frequencies) / rope.pairs, rope.pairs}));
  }

  Decoder* model_;
  const Config* config_;
  TensorReader* tensors_;
  const LLMOptions* options_;
  std::string prefix_;
  std::vector<Job> jobs_;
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
  } else if (target.has("warps") && (name == "auto" || name == "float16" || name == "bfloat16")) {
    const std::string stated = checkpoint.config["dtype"].otherwise(checkpoint.config["torch_dtype"]).word();
    const bool has_bfloat16 = stated == "bfloat16" || std::ranges::any_of(checkpoint.entries, [](const auto& named) {
                                const ArrayView& view = named.second.array.view;
                                return view.dtype == DType::bfloat16 && view.shape.size() == 2;
                              });
    const bool is_bfloat16 = name == "auto" ? has_bfloat16 || model.config.overflows_float16 : name == "bfloat16";
    model.activations = model.cache = is_bfloat16 ? DType::bfloat16 : DType::float16;
  } else {
    throw value_error("activations is '{}', but on {} it must be {}'auto' or None", given, model.facts->name,
                      on_cpu                ? "'int8', "
                      : target.has("warps") ? "'float16', 'bfloat16', "
                                            : "");
  }
}

void check_fits(std::int64_t size, Device& device) {
  if (const std::int64_t free = device.free_memory(); size > free) {
    throw system_error(
        "the model's weights take {} MB, but {} has {} MB free; take a smaller model or a file with fewer bits, pass "
        "weights=\"int4\" for one in floats, or choose another device",
        size / 1'000'000, device.facts.name, free / 1'000'000);
  }
}

}  // namespace

std::vector<Weight> Decoder::multiplied_weights() const {
  std::vector<const Linear*> all{&head};
  for (const Layer& layer : layers) all.insert(all.end(), {&layer.qkv, &layer.output, &layer.gate_up, &layer.down});
  std::vector<Weight> weights;
  for (const Linear* linear : all)
    std::ranges::transform(linear->parts, std::back_inserter(weights), &Linear::Part::weight);
  return weights;
}

std::int64_t Decoder::bytes_read_per_token() const {
  std::int64_t size = 0;
  for (const Weight& weight : multiplied_weights()) size += weight.nbytes();
  return size;
}

Decoder load_decoder(const checkpoints::Checkpoint& checkpoint, const LLMOptions& options, const Device::Facts& facts,
                     Device* device) {
  const checkpoints::Audit audit(options.ignore);
  Decoder model;
  model.facts = &facts;
  model.batch_invariant = options.batch_invariant;
  model.config = read_config(checkpoint.config, audit);
  choose_types(model, checkpoint, options.activations);
  TensorReader tensors(checkpoint.entries, facts, device);
  DecoderLoader loader(model, tensors, options);
  if (device != nullptr) check_fits(loader.total_size(), *device);
  loader.load_matrices();
  // Images are not read, and neither the cache nor the activations are rounded by the checkpoint's scales.
  tensors.check_all_read(
      {"*vision_tower.*", "*multi_modal_projector.*", "*rotary_emb.inv_freq", "[qkv]_scale", "kv_scale", "prob_scale",
       "[qkv]_zero_point", "[kv]_bias", "input_scale", "input_scale_ub", "input_global_scale", "input_zero_point",
       "output_scale", "output_zero_point", "activation_scale", "*_quantizer._amax"},
      audit);
  return model;
}

}  // namespace bitlathe::llm
