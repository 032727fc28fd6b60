// The engine's model with only some of its matrices loaded, which takes a whole text through one sublayer at a time.
// A layer has two sublayers: its attention, and its feed-forward network.
#pragma once

#include "calibration/statistics.hpp"
#include "calibration/text.hpp"
#include "llm/forward.hpp"
#include "llm/loader.hpp"

namespace bitlathe::calibration {

// A text between two sublayers.
struct HiddenStates {
  std::int64_t length;  // of each sequence
  Array residual;
  Array layer_inputs;
  Array cache;  // only where layers read the keys and values of earlier ones

  [[nodiscard]] std::int64_t rows() const { return residual.view.shape[0]; }
};

// Rows that run at once. They are whole sequences.
struct Chunk {
  std::int64_t first;
  std::int64_t rows;

  [[nodiscard]] ArrayView of(const ArrayView& all) const { return slice(all, first, rows); }
};

// Some of a model's matrices, by their jobs.
using Linears = std::map<std::size_t, llm::Linear>;

// Weights that are to stand in for tensors, by their names in the checkpoint.
using Weights = std::map<std::string, WeightSource>;

class LayerwiseModel {
 public:
  // Throws if the engine does not run it.
  LayerwiseModel(Algebra& algebra, checkpoints::Checkpoint checkpoint, LLMOptions options);

  [[nodiscard]] Algebra& algebra() const { return *algebra_; }
  [[nodiscard]] const checkpoints::Checkpoint& checkpoint() const { return checkpoint_; }  // named as a model's
  [[nodiscard]] const llm::Config& config() const { return listed_.model.config; }
  [[nodiscard]] const llm::StepArrays& arrays() const { return arrays_; }
  [[nodiscard]] std::span<const llm::LinearJobs::Job> jobs() const { return listed_.jobs.listed(); }
  [[nodiscard]] std::vector<std::size_t> jobs_in(std::optional<std::size_t> layer) const;  // never the head's own
  [[nodiscard]] std::vector<std::size_t> embedding_jobs() const { return jobs_in(std::nullopt); }
  [[nodiscard]] std::size_t head_job() const;  // which is the embedding's if they are tied
  [[nodiscard]] std::vector<std::string> modules_of(const std::string& stored) const;  // as the jobs name them

  [[nodiscard]] llm::Linear load(std::size_t job, const Weights& replacements = {}) const;
  [[nodiscard]] Linears load(const std::vector<std::size_t>& some_jobs) const;
  void use(const Linears& linears);  // and no others

  HiddenStates embed(const Sequences& text);
  void advance(HiddenStates& states, std::size_t sublayer);
  [[nodiscard]] HiddenStates after(const HiddenStates& states, std::size_t sublayer);

  // A job's matmul within a sublayer.
  struct Use {
    std::size_t job;
    bool is_normed;  // its x is the normed residual
    bool is_routed;
    bool ends_sublayer;  // by adding its result, as it is, to the residual
  };
  std::vector<Use> uses_in(const HiddenStates& states, std::size_t sublayer);  // in their order

  // Runs a sublayer up to a job's matmul, or else to its end, and gives that matmul's x. The states stay as they are.
  ArrayView input_of(std::size_t job, const HiddenStates& states, Chunk chunk, std::size_t sublayer, bool to_the_end);

  [[nodiscard]] std::vector<Chunk> chunks(const HiddenStates& states, std::int64_t at_least = 1) const;

  // These take the final states.
  Statistics head_statistics(const HiddenStates& states);
  struct Contender {
    const HiddenStates* states;
    llm::Linear head;
  };
  std::vector<double> divergences(const Contender& reference, std::span<const Contender> others);  // KL, for a token

 private:
  struct Step {
    llm::StepShape shape;
    llm::StepMemory memory;
  };

  Step prepare(const HiddenStates& states, Chunk chunk, std::span<const Token> tokens = {});
  llm::StepPart sublayer_of(const HiddenStates& states, Chunk chunk, std::size_t sublayer);
  llm::StepPart head_of(const HiddenStates& states, Chunk chunk);
  [[nodiscard]] std::size_t job_of(const llm::MatmulInput& input) const;
  [[nodiscard]] std::int64_t pages_for(std::int64_t length) const;
  Array new_cache(std::int64_t length, std::int64_t rows);

  Algebra* algebra_;
  bool has_gguf_names_;
  checkpoints::Checkpoint checkpoint_;
  LLMOptions options_;
  llm::ListedDecoder listed_;
  llm::StepShape largest_;
  Array memory_;
  llm::StepArrays arrays_;
  Array inputs_;
  Array cache_;  // for one chunk
};

}  // namespace bitlathe::calibration
