#include "calibration/sequential.hpp"

#include <cmath>

#include "calibration/inputs.hpp"

namespace bitlathe::calibration {
namespace {

// A model's matrices at hand, and how far the text has come through it.
struct Side {
  Linears linears;
  HiddenStates fitted = {};
  HiddenStates held_out = {};
};

class SequentialPass {
 public:
  SequentialPass(LayerwiseModel& model, std::span<Fusion> fusions, std::function<void(const Weights&)> keep)
      : model_(&model), algebra_(&model.algebra()), fusions_(fusions), keep_(std::move(keep)) {}

  // A tied head is the embedding, so that comes first.
  void start(const Text& text, std::optional<Statistics> of_head) {
    const std::size_t head = model_->head_job();
    if (of_head)
      rounded_head_ =
          finished(*fusion_of_job(fusions_, head), [&](std::int64_t /*expert*/) { return std::move(*of_head); });
    for (const std::size_t job : model_->embedding_jobs()) {
      if (const Fusion* fusion = fusion_of_job(fusions_, job))
        rounded_.linears[job] = job == head && rounded_head_ ? *rounded_head_ : finished(*fusion, {});
    }
    exact_.linears = model_->load(model_->embedding_jobs());
    rounded_.linears.insert(exact_.linears.begin(), exact_.linears.end());
    for (Side* side : {&exact_, &rounded_}) {
      model_->use(side->linears);
      std::tie(side->fitted, side->held_out) = std::pair(model_->embed(text.fitted), model_->embed(text.held_out));
    }
    drop_linears();
  }

  void pass_layer(std::size_t layer) {
    rounded_.linears = exact_.linears = model_->load(model_->jobs_in(layer));
    pass_sublayer(2 * layer);
    pass_sublayer(2 * layer + 1);
    drop_linears();
  }

  double divergence() {
    const llm::Linear head = model_->load(model_->head_job());
    return model_->divergences({&exact_.held_out, head}, {{{&rounded_.held_out, rounded_head_.value_or(head)}}})[0];
  }

 private:
  void drop_linears() { model_->use(rounded_.linears = exact_.linears = {}); }

  llm::Linear finished(const Fusion& fusion, const Fusion::StatisticsOf& statistics) {
    const Weights weights = fusion.rounded_at(fusion.rung, *algebra_, statistics);
    keep_(weights);
    return model_->load(*fusion.job, weights);
  }

  void pass_sublayer(std::size_t sublayer) {
    model_->use(exact_.linears);
    model_->advance(exact_.held_out, sublayer);
    HiddenStates wanted = model_->after(exact_.fitted, sublayer);
    const std::vector<float> of_tokens = token_weights(*algebra_, wanted.residual.view);
    for (const LayerwiseModel::Use& use : model_->uses_in(wanted, sublayer)) {
      const Fusion* fusion = fusion_of_job(fusions_, use.job);
      if (fusion == nullptr) continue;
      model_->use(rounded_.linears);
      if (use.is_routed) {  // the float model may route a token elsewhere, so there is no drift to aim at
        const Inputs inputs(*model_, use, rounded_.fitted, sublayer, of_tokens);
        rounded_.linears[use.job] = finished(*fusion, [&](std::int64_t expert) { return inputs.statistics(expert); });
      } else {
        rounded_.linears[use.job] = finished(
            *fusion, [&](std::int64_t /*expert*/) { return statistics(*fusion, use, sublayer, wanted, of_tokens); });
      }
    }
    model_->use(rounded_.linears);
    model_->advance(rounded_.fitted, sublayer);
    model_->advance(rounded_.held_out, sublayer);
    exact_.fitted = std::move(wanted);
  }

  // A matmul that ends the sublayer aims at the float model's whole residual, and any other at its own float result.
  Statistics statistics(const Fusion& fusion, const LayerwiseModel::Use& use, std::size_t sublayer,
                        const HiddenStates& wanted, std::span<const float> of_tokens) {
    const std::int64_t columns = fusion.members[0].matrix.shape().back();
    Statistics statistics(*algebra_, columns, std::llround(fusion.weights()) / columns);
    const Array weights = algebra_->uploaded(of_tokens);
    const std::vector<Chunk> chunks = model_->chunks(wanted, 2);
    const Array exact_x = algebra_->empty(DType::float32, {use.ends_sublayer ? 0 : chunks[0].rows, columns});
    for (int half = 0; const Chunk chunk : chunks) {
      if (!use.ends_sublayer) {
        model_->use(exact_.linears);
        algebra_->mix({model_->input_of(use.job, exact_.fitted, chunk, sublayer, false)},
                      slice(exact_x.view, 0, chunk.rows));
        model_->use(rounded_.linears);
      }
      const Samples samples{model_->input_of(use.job, rounded_.fitted, chunk, sublayer, use.ends_sublayer),
                            use.is_normed ? std::nullopt : std::optional(chunk.of(weights.view))};
      if (use.ends_sublayer) {
        statistics.add_with_results(samples, chunk.of(wanted.residual.view), model_->arrays().all.residual, half);
      } else {
        statistics.add_with_exact_x(samples, exact_x.view, half);
      }
      half = 1 - half;
    }
    return statistics;
  }

  LayerwiseModel* model_;
  Algebra* algebra_;
  std::span<Fusion> fusions_;
  std::function<void(const Weights&)> keep_;
  Side exact_;
  Side rounded_;
  std::optional<llm::Linear> rounded_head_;
};

}  // namespace

double round_in_sequence(LayerwiseModel& model, std::span<Fusion> fusions, const Text& text,
                         std::optional<Statistics> of_head, const std::function<void(const Weights&)>& keep,
                         const std::function<void()>& progress) {
  SequentialPass pass(model, fusions, keep);
  pass.start(text, std::move(of_head));
  for (std::size_t layer = 0; layer < model.config().layers.size(); ++layer) {
    pass.pass_layer(layer);
    progress();
  }
  return pass.divergence();
}

}  // namespace bitlathe::calibration
