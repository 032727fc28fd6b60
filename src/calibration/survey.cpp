#include "calibration/survey.hpp"

#include <cmath>

#include "base/support/error.hpp"

namespace bitlathe::calibration {
namespace {

constexpr double probe_bits = 3.3;  // few, so that its error stands out from that of 16-bit activations
constexpr std::int64_t probe_sequences = 4;
constexpr std::int64_t sequences_for_head = 8;

// Feedback and the later layers make up for about half of the error of the layers' matrices, but not of these.
constexpr double outer_penalty = 2;

std::size_t probe_rung(const Unit& unit) {
  std::size_t rung = 0;
  while (rung + 1 < unit.members[0].ladder.size() && unit.bits(rung + 1) < (probe_bits + 0.3) * unit.weights()) ++rung;
  return rung;
}

class Prober {
 public:
  // The probes pile up, so their time grows with the square of the depth.
  Prober(LayerwiseModel& model, std::span<Unit> units, const Sequences& text, const Linears& embeddings)
      : model_(&model), units_(units) {
    const Sequences few = text.starts(probe_sequences, model.algebra().is_on_cpu() ? 128 : 256);
    clean_ = model.embed(few);
    for (const auto& [job, linear] : embeddings) {
      Unit* const unit = unit_of_job(units, job);
      if (unit == nullptr) continue;
      Linears changed = embeddings;
      changed[job] = coarse(*unit);
      model.use(changed);
      probes_.push_back({model.embed(few), {{unit, outer_penalty}}});
    }
  }

  void pass(std::size_t sublayer, const Linears& exact) {
    model_->use(exact);
    HiddenStates next = model_->after(clean_, sublayer);
    for (Probe& probe : probes_) model_->advance(probe.states, sublayer);
    std::vector<std::pair<Unit*, double>> shares;
    Linears all_changed = exact;
    double total = std::numeric_limits<double>::min();
    for (const LayerwiseModel::Use& use : model_->uses_in(clean_, sublayer)) {
      Unit* const unit = unit_of_job(units_, use.job);
      if (unit == nullptr) continue;
      Linears changed = exact;
      all_changed[use.job] = changed[use.job] = coarse(*unit);
      model_->use(changed);
      total += shares.emplace_back(unit, relative_error(model_->after(clean_, sublayer), next)).second;
    }
    for (auto& [unit, share] : shares) share /= total;
    model_->use(all_changed);
    if (!shares.empty()) probes_.push_back({model_->after(clean_, sublayer), shares});
    clean_ = std::move(next);
  }

  void finish(const llm::Linear& head) {
    std::vector<LayerwiseModel::Contender> contenders;
    probes_.reserve(probes_.size() + 1);
    for (const Probe& probe : probes_) contenders.push_back({&probe.states, head});
    if (Unit* const unit = unit_of_job(units_, model_->head_job())) {
      probes_.push_back({clean_, {{unit, outer_penalty}}});
      contenders.push_back({&clean_, coarse(*unit)});
    }
    const std::vector<double> losses = model_->divergences({&clean_, head}, contenders);
    for (std::size_t i = 0; i < losses.size(); ++i) {
      if (!std::isfinite(losses[i])) throw value_error("the float model's logits are not finite");
      for (const auto& [unit, share] : probes_[i].shares)
        unit->sensitivity =
            unit->sensitivity.value_or(0) + std::max(losses[i] * share, 1e-9) / unit->error(probe_rung(*unit));
    }
  }

 private:
  struct Probe {
    HiddenStates states;
    std::vector<std::pair<Unit*, double>> shares;  // of its loss
  };

  [[nodiscard]] llm::Linear coarse(const Unit& unit) const {
    return model_->load(*unit.job, unit.rounded_at(probe_rung(unit), model_->algebra()));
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
  std::span<Unit> units_;
  HiddenStates clean_;
  std::vector<Probe> probes_;
};

}  // namespace

std::optional<Statistics> survey(LayerwiseModel& model, std::span<Unit> units, const Sequences& text,
                                 const std::function<void()>& progress) {
  const bool has_choice =
      std::ranges::any_of(units, [](const Unit& unit) { return unit.members[0].ladder.size() > 1; });
  const bool rounds_head = unit_of_job(units, model.head_job()) != nullptr;
  if (!has_choice && !rounds_head) return std::nullopt;
  std::optional<HiddenStates> for_head;
  std::optional<Prober> prober;
  Linears exact = model.load_embeddings();
  model.use(exact);
  if (rounds_head) for_head = model.embed(text.starts(sequences_for_head, text.length));
  if (has_choice) prober.emplace(model, units, text, exact);
  for (std::size_t layer = 0; layer < model.config().layers.size(); ++layer) {
    model.use(exact = {});
    exact = model.load_layer(layer);
    for (const std::size_t sublayer : {2 * layer, 2 * layer + 1}) {
      model.use(exact);
      if (for_head) model.advance(*for_head, sublayer);
      if (prober) prober->pass(sublayer, exact);
    }
    progress();
  }
  const llm::Linear head = model.load(model.head_job());
  if (prober) prober->finish(head);
  model.use({{model.head_job(), head}});
  return for_head ? std::optional(model.head_statistics(*for_head)) : std::nullopt;
}

}  // namespace bitlathe::calibration
