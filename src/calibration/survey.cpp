#include "calibration/survey.hpp"

#include <cmath>

#include "base/support/error.hpp"
#include "calibration/inputs.hpp"

namespace bitlathe::calibration {
namespace {

constexpr double probe_bits = 3.6;  // at most, so that its error stands out from that of 16-bit activations
constexpr std::int64_t probe_sequences = 4;
constexpr std::int64_t probe_length = 128;    // eight times the tokens gained 1%
constexpr std::int64_t sample_sequences = 8;  // for the statistics

// Later layers make up for some of the error of the layers' matrices, but not for that of the embedding or the head.
constexpr double outer_penalty = 1.2;

std::size_t probe_rung(const Fusion& fusion) {
  std::size_t rung = 0;
  while (rung + 1 < fusion.members[0].ladder.size() && fusion.bits(rung + 1) < probe_bits * fusion.weights()) ++rung;
  return rung;
}

class Prober {
 public:
  // The probes pile up, so their time grows with the square of the depth.
  Prober(LayerwiseModel& model, std::span<Fusion> fusions, Sequences few)
      : model_(&model), fusions_(fusions), few_(std::move(few)) {
    for (const std::size_t job : model.embedding_jobs()) {
      if (const Fusion* fusion = fusion_of_job(fusions, job)) coarse_embeddings_[job] = coarse(*fusion, {});
    }
  }

  void embed(const Linears& exact) {
    clean_ = model_->embed(few_);
    for (const auto& [job, linear] : std::exchange(coarse_embeddings_, {})) {
      Linears changed = exact;
      changed[job] = linear;
      model_->use(changed);
      probes_.push_back({model_->embed(few_), {{fusion_of_job(fusions_, job), outer_penalty}}});
    }
  }

  // `samples` are other tokens, before the sublayer.
  void pass(std::size_t sublayer, const Linears& exact, const HiddenStates& samples,
            std::span<const float> of_samples) {
    model_->use(exact);
    HiddenStates next = model_->after(clean_, sublayer);
    for (Probe& probe : probes_) model_->advance(probe.states, sublayer);
    std::vector<std::pair<Fusion*, double>> shares;
    Linears all_changed = exact;
    double total = std::numeric_limits<double>::min();
    for (const LayerwiseModel::Use& use : model_->uses_in(clean_, sublayer)) {
      Fusion* const fusion = fusion_of_job(fusions_, use.job);
      if (fusion == nullptr) continue;
      Linears changed = exact;
      model_->use(exact);
      const Inputs inputs(*model_, use, samples, sublayer, of_samples);
      all_changed[use.job] = changed[use.job] = coarse(*fusion, std::bind_front(&Inputs::statistics, &inputs));
      model_->use(changed);
      total += shares.emplace_back(fusion, relative_error(model_->after(clean_, sublayer), next)).second;
    }
    for (auto& [fusion, share] : shares) share /= total;
    model_->use(all_changed);
    if (!shares.empty()) probes_.push_back({model_->after(clean_, sublayer), shares});
    clean_ = std::move(next);
  }

  void finish(const HiddenStates& samples) {
    std::optional<llm::Linear> coarse_head;
    if (Fusion* const fusion = fusion_of_job(fusions_, model_->head_job())) {
      coarse_head = coarse(*fusion, [&](std::int64_t /*expert*/) { return model_->head_statistics(samples); });
      probes_.push_back({clean_, {{fusion, outer_penalty}}});
    }
    const llm::Linear head = model_->load(model_->head_job());
    std::vector<LayerwiseModel::Contender> contenders;
    for (const Probe& probe : probes_) contenders.push_back({&probe.states, head});
    if (coarse_head) contenders.back().head = *coarse_head;
    const std::vector<double> losses = model_->divergences({&clean_, head}, contenders);
    for (std::size_t i = 0; i < losses.size(); ++i) {
      if (!std::isfinite(losses[i])) throw value_error("the float model's logits are not finite");
      for (const auto& [fusion, share] : probes_[i].shares)
        fusion->sensitivity =
            fusion->sensitivity.value_or(0) + std::max(losses[i] * share, 1e-9) / fusion->error(probe_rung(*fusion));
    }
  }

 private:
  struct Probe {
    HiddenStates states;
    std::vector<std::pair<Fusion*, double>> shares;  // of its loss
  };

  [[nodiscard]] llm::Linear coarse(const Fusion& fusion, const Fusion::StatisticsOf& statistics) const {
    return model_->load(*fusion.job, fusion.rounded_at(probe_rung(fusion), model_->algebra(), statistics));
  }

  // Each token's counts against its own residual, as the next norm divides by that.
  [[nodiscard]] double relative_error(const HiddenStates& spoiled, const HiddenStates& exact) const {
    Algebra& algebra = model_->algebra();
    const ArrayView& errors = spoiled.residual.view;
    algebra.mix({errors, 1, exact.residual.view, -1}, errors);
    std::vector<float> squares = algebra.row_dots(errors, errors);
    std::ranges::transform(squares, algebra.row_dots(exact.residual.view, exact.residual.view), squares.begin(),
                           [](float error, float whole) { return whole > 0 ? error / whole : 0; });
    return total_of(squares);
  }

  LayerwiseModel* model_;
  std::span<Fusion> fusions_;
  Sequences few_;
  Linears coarse_embeddings_;  // made before the floats are loaded, which spares memory
  HiddenStates clean_;
  std::vector<Probe> probes_;
};

}  // namespace

std::optional<Statistics> survey(LayerwiseModel& model, std::span<Fusion> fusions, const Sequences& text,
                                 const std::function<void()>& progress) {
  const bool has_choice =
      std::ranges::any_of(fusions, [](const Fusion& fusion) { return fusion.members[0].ladder.size() > 1; });
  const bool rounds_head = fusion_of_job(fusions, model.head_job()) != nullptr;
  if (!has_choice && !rounds_head) return std::nullopt;
  std::optional<Prober> prober;
  if (has_choice)
    prober.emplace(model, fusions, text.some(text.count() - probe_sequences, probe_sequences, probe_length));
  Linears exact = model.load(model.embedding_jobs());
  model.use(exact);
  HiddenStates samples = model.embed(text.some(0, sample_sequences, text.length));
  if (prober) prober->embed(exact);
  for (std::size_t layer = 0; layer < model.config().layers.size(); ++layer) {
    model.use(exact = {});
    exact = model.load(model.jobs_in(layer));
    for (const std::size_t sublayer : {2 * layer, 2 * layer + 1}) {
      model.use(exact);
      HiddenStates next = model.after(samples, sublayer);
      if (prober) prober->pass(sublayer, exact, samples, token_weights(model.algebra(), next.residual.view));
      samples = std::move(next);
    }
    progress();
  }
  model.use(exact = {});
  if (prober) prober->finish(samples);
  return rounds_head ? std::optional(model.head_statistics(samples)) : std::nullopt;
}

}  // namespace bitlathe::calibration
