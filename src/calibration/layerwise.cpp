#include "calibration/layerwise.hpp"

#include <numeric>

#include "base/support/integers.hpp"
#include "checkpoints/gguf_model.hpp"
#include "checkpoints/model.hpp"

namespace bitlathe::calibration {
namespace {

checkpoints::Checkpoint named_as_model(checkpoints::Checkpoint checkpoint, bool has_gguf_names,
                                       const LLMOptions& options) {
  if (has_gguf_names || !checkpoint.metadata) name_as_model(checkpoint, checkpoints::Audit(options.ignore));
  return checkpoint;
}

llm::StepShape largest_chunk(const Target& target) {
  const llm::StepLimits limits = llm::step_limits(target);
  return {.rows = std::max(limits.prompt_rows, longest_sequence), .outputs = limits.sequences};
}

checkpoints::Entry entry_of(const WeightSource& weight) {
  return {.file = "the output", .kind = "bitlathe", .stored = {}, .open = [weight] { return weight; }};
}

template <typename Line>
Line& line_of(const ArrayView& array, std::int64_t number) {
  return static_cast<Line*>(array.data)[number];
}

}  // namespace

LayerwiseModel::LayerwiseModel(Algebra& algebra, checkpoints::Checkpoint checkpoint, LLMOptions options)
    : algebra_(&algebra),
      has_gguf_names_(checkpoint.entries.contains("token_embd") || checkpoint.entries.contains("token_embd.weight")),
      checkpoint_(named_as_model(std::move(checkpoint), has_gguf_names_, options)),
      options_(std::move(options)),
      listed_(checkpoint_, options_, algebra.device().facts, &algebra.device()),
      largest_(largest_chunk(algebra.device().facts.target)),
      memory_(algebra.zeros(ceil_div(llm::StepArrays(listed_.model, largest_, nullptr).size, 4096), 1024)),
      arrays_(listed_.model, largest_, memory_.view.data) {
  for (const llm::LinearJobs::Job& job : jobs()) listed_.tensors.claim(job.source);
  listed_.tensors.check_all_read(listed_.unused, checkpoints::Audit(options_.ignore));
}

std::vector<std::size_t> LayerwiseModel::jobs_in(std::optional<std::size_t> layer) const {
  std::vector<std::size_t> found;
  for (std::size_t job = 0; job < jobs().size(); ++job) {
    if (jobs()[job].layer == layer && jobs()[job].target != &listed_.model.head) found.push_back(job);
  }
  return found;
}

std::size_t LayerwiseModel::head_job() const {
  const auto found = std::ranges::find(jobs(), &listed_.model.head, &llm::LinearJobs::Job::target);
  return found != jobs().end() ? found - jobs().begin() : 0;
}

std::vector<std::string> LayerwiseModel::modules_of(const std::string& stored) const {
  if (!has_gguf_names_) return {stored};
  std::vector<std::string> modules;
  for (const auto& [name, entry] : translated(checkpoint_, {{stored, entry_of({})}})) modules.push_back(name);
  return modules;
}

llm::Linear LayerwiseModel::load(std::size_t job, const Weights& replacements) const {
  checkpoints::Entries entries;
  for (const auto& [name, weight] : replacements) entries[name] = entry_of(weight);
  if (has_gguf_names_) entries = translated(checkpoint_, std::move(entries));
  entries.insert(checkpoint_.entries.begin(), checkpoint_.entries.end());  // NAME is looked for before NAME.weight
  return llm::TensorReader(entries, algebra_->device().facts, &algebra_->device()).linear(jobs()[job].source);
}

Linears LayerwiseModel::load(const std::vector<std::size_t>& some_jobs) const {
  Linears linears;
  for (const std::size_t job : some_jobs) linears[job] = load(job);
  return linears;
}

void LayerwiseModel::use(const Linears& linears) {
  algebra_->finish();
  for (const llm::LinearJobs::Job& job : jobs()) *job.target = {};
  for (const auto& [job, linear] : linears) *jobs()[job].target = linear;
  listed_.model.head = *jobs()[head_job()].target;
}

std::int64_t LayerwiseModel::pages_for(std::int64_t length) const {
  return ceil_div(length, page_tokens) + llm::pages_in_state(listed_.model);
}

Array LayerwiseModel::new_cache(std::int64_t length, std::int64_t rows) {
  return algebra_->zeros(rows / length * pages_for(length), llm::page_size(listed_.model) / 4);
}

std::vector<Chunk> LayerwiseModel::chunks(const HiddenStates& states, std::int64_t at_least) const {
  const std::int64_t sequences =
      std::min(largest_.rows / states.length, ceil_div(states.rows() / states.length, at_least));
  std::vector<Chunk> all;
  for (std::int64_t first = 0; first < states.rows(); first += all.back().rows)
    all.push_back({first, std::min(sequences * states.length, states.rows() - first)});
  return all;
}

// Each sequence lists the pages of its state twice, to read and to write, and then those of its keys and values.
LayerwiseModel::Step LayerwiseModel::prepare(const HiddenStates& states, Chunk chunk, std::span<const Token> tokens) {
  const auto length = static_cast<std::int32_t>(states.length);
  const auto sequences = static_cast<std::int32_t>(chunk.rows / length);
  const auto pages = static_cast<std::int32_t>(pages_for(length));
  const auto in_state = static_cast<std::int32_t>(llm::pages_in_state(listed_.model));
  const auto tile = static_cast<std::int32_t>(llm::tile_rows(listed_.model));
  const std::int64_t listed = std::int64_t{sequences} * (pages + in_state);
  const llm::StepShape shape{.rows = chunk.rows, .tiles = sequences * ceil_div(length, tile), .chunks = sequences};

  std::vector<std::byte> bytes(llm::StepInputs(shape, listed, nullptr, "").size);
  const llm::StepInputs inputs(shape, listed, bytes.data(), "cpu");
  for (std::int32_t i = 0; i < sequences; ++i) {
    const std::int32_t list = i * (pages + in_state);
    for (std::int32_t j = 0; j < pages + in_state; ++j)
      line_of<std::int32_t>(inputs.pages, list + j) = i * pages + (j < in_state ? j : j - in_state);
    for (std::int32_t j = 0, row = i * length; j < length; ++j, ++row)
      line_of<TokenRow>(inputs.rows, row) = {tokens.empty() ? 0 : tokens[row], j, list + 2 * in_state};
    for (std::int32_t j = 0; j * tile < length; ++j)
      line_of<QueryTile>(inputs.tiles, j * sequences + i) = {i * length + j * tile, std::min(tile, length - j * tile)};
    line_of<QueryTile>(inputs.chunks, i) = {i * length, length};
  }
  if (!inputs_.memory || inputs_.view.shape[0] < inputs.size) inputs_ = algebra_->empty(DType::uint8, {inputs.size});
  algebra_->upload(bytes.data(), slice(inputs_.view, 0, inputs.size));

  const std::int64_t needed = std::int64_t{sequences} * pages;
  if (!states.cache.memory && (!cache_.memory || cache_.view.shape[0] < needed)) cache_ = new_cache(length, chunk.rows);
  const ArrayView cache =
      states.cache.memory ? slice(states.cache.view, chunk.first / length * pages, needed) : cache_.view;
  return {shape, {{shape, listed, inputs_.view.data, inputs_.view.device}, arrays_, {cache.data, needed}, {}}};
}

HiddenStates LayerwiseModel::embed(const Sequences& text) {
  const std::int64_t rows = std::ssize(text.tokens);
  const ArrayView& layer_inputs = arrays_.all.layer_inputs;
  HiddenStates states{text.length,
                      algebra_->empty(DType::float32, {rows, config().hidden}),
                      algebra_->empty(layer_inputs.dtype, {rows, layer_inputs.shape[1]}),
                      {}};
  if (std::ranges::any_of(config().layers,
                          [](const llm::LayerConfig& layer) { return layer.reads_cache_of.has_value(); }))
    states.cache = new_cache(text.length, rows);
  for (const Chunk chunk : chunks(states)) {
    const Step step = prepare(states, chunk, std::span(text.tokens).subspan(chunk.first, chunk.rows));
    algebra_->run(llm::embedding_part(listed_.model, step.shape, step.memory).list);
    algebra_->copy(slice(arrays_.all.residual, 0, chunk.rows), chunk.of(states.residual.view));
    algebra_->copy(slice(layer_inputs, 0, chunk.rows), chunk.of(states.layer_inputs.view));
  }
  return states;
}

llm::StepPart LayerwiseModel::sublayer_of(const HiddenStates& states, Chunk chunk, std::size_t sublayer) {
  const Step step = prepare(states, chunk);
  algebra_->copy(chunk.of(states.residual.view), arrays_.all.residual);
  algebra_->copy(chunk.of(states.layer_inputs.view), arrays_.all.layer_inputs);
  return llm::sublayer_part(listed_.model, step.shape, step.memory, sublayer);
}

void LayerwiseModel::advance(HiddenStates& states, std::size_t sublayer) {
  for (const Chunk chunk : chunks(states)) {
    algebra_->run(sublayer_of(states, chunk, sublayer).list);
    algebra_->copy(slice(arrays_.all.residual, 0, chunk.rows), chunk.of(states.residual.view));
  }
}

HiddenStates LayerwiseModel::after(const HiddenStates& states, std::size_t sublayer) {
  HiddenStates next{states.length, algebra_->copy_of(states.residual.view), states.layer_inputs,
                    states.cache.memory ? algebra_->copy_of(states.cache.view) : Array()};
  advance(next, sublayer);
  return next;
}

std::size_t LayerwiseModel::job_of(const llm::MatmulInput& input) const {
  return std::ranges::find_if(jobs(),
                              [&](const llm::LinearJobs::Job& job) {
                                return std::ranges::any_of(job.target->parts,
                                                           [&](const auto& part) { return &part == input.part; });
                              }) -
         jobs().begin();
}

std::vector<LayerwiseModel::Use> LayerwiseModel::uses_in(const HiddenStates& states, std::size_t sublayer) {
  std::vector<Use> uses;
  for (const llm::MatmulInput& input : sublayer_of(states, chunks(states)[0], sublayer).inputs) {
    const std::size_t job = job_of(input);
    if (uses.empty() || uses.back().job != job)
      uses.push_back({job, input.x.data == arrays_.normed.data, jobs()[job].source.experts > 0, input.ends_sublayer});
  }
  return uses;
}

ArrayView LayerwiseModel::input_of(std::size_t job, const HiddenStates& states, Chunk chunk, std::size_t sublayer,
                                   bool to_the_end) {
  llm::StepPart part = sublayer_of(states, chunk, sublayer);
  const llm::MatmulInput& input = *std::ranges::find(part.inputs, job, std::bind_front(&LayerwiseModel::job_of, this));
  if (!to_the_end) part.list.launches.resize(input.launches_before);
  algebra_->run(std::move(part.list));
  return input.x;
}

llm::StepPart LayerwiseModel::head_of(const HiddenStates& states, Chunk chunk) {
  algebra_->copy(chunk.of(states.residual.view), arrays_.all.residual);
  const llm::StepShape shape{.rows = chunk.rows};
  return llm::head_part(listed_.model, shape, {{shape, 0, nullptr, ""}, arrays_, {}, {}});
}

Statistics LayerwiseModel::head_statistics(const HiddenStates& states) {
  Statistics statistics(*algebra_, config().hidden);
  use({});  // which leaves only the norm
  for (const Chunk chunk : chunks(states)) {
    algebra_->run(head_of(states, chunk).list);
    statistics.add({slice(arrays_.normed, 0, chunk.rows)});
  }
  return statistics;
}

std::vector<double> LayerwiseModel::divergences(const Contender& reference, std::span<const Contender> others) {
  const std::int64_t rows = reference.states->rows();
  std::vector<double> means(others.size());
  for (std::int64_t first = 0; first < rows; first += largest_.outputs) {
    const auto logits_of = [&](const Contender& contender) {
      const Chunk chunk{first, std::min(largest_.outputs, rows - first)};
      use({{head_job(), contender.head}});
      algebra_->run(head_of(*contender.states, chunk).list);
      return slice(arrays_.logits, 0, chunk.rows);
    };
    const Array wanted = algebra_->copy_of(logits_of(reference));
    for (std::size_t i = 0; i < others.size(); ++i)
      means[i] += total_of(algebra_->divergences(wanted.view, logits_of(others[i]))) / static_cast<double>(rows);
  }
  use({});
  return means;
}

}  // namespace bitlathe::calibration
