#include "calibration/quantizer.hpp"

#include <cmath>

#include "base/support/error.hpp"
#include "calibration/allocation.hpp"
#include "calibration/sequential.hpp"
#include "calibration/survey.hpp"
#include "checkpoints/choice.hpp"
#include "llm/generator.hpp"

namespace bitlathe::calibration {
namespace {

constexpr std::int64_t usual_tokens_on_cpu = 1 << 14;
constexpr std::int64_t usual_tokens_on_gpu = 1 << 16;

// The model that writes the text has int8 weights. On a CPU, all but a few of its layers wait on disk, unless it is
// small.
LLMOptions options_for_sampling(const LayerwiseModel& model, const Recipe& recipe) {
  std::map<std::optional<std::size_t>, std::int64_t> movable;  // bytes of floats, in each layer
  std::int64_t kept = 0;
  for (const llm::LinearJobs::Job& job : model.jobs()) (job.may_move ? movable[job.layer] : kept) += job.size;
  std::int64_t limit = 1 << 29;
  for (const auto& [layer, size] : movable) limit = std::max(limit, kept + 2 * size);
  Device& device = model.algebra().device();
  if (!model.algebra().is_on_cpu()) limit = std::max(limit, device.free_memory() / 2);
  return {.device = device.facts.name,
          .weights = "int8",
          .ignore = recipe.ignore,
          .kv_cache = "int8",
          .memory_limit = limit};
}

Text text_for(const LayerwiseModel& model, const Recipe& recipe) {
  const std::int64_t count =
      recipe.tokens.value_or(model.algebra().is_on_cpu() ? usual_tokens_on_cpu : usual_tokens_on_gpu);
  if (recipe.document) return given_text(model.checkpoint(), model.config(), *recipe.document, count);
  return sampled_text(model.checkpoint(), model.config(), options_for_sampling(model, recipe), count);
}

// As measured on small models: a matrix matters as the root of its size, and an embedding far more.
double usual_sensitivity(const Fusion& fusion) {
  double sum = 0;
  for (const Fusion::Member& member : fusion.members)
    sum += static_cast<double>(element_count(member.matrix.shape())) * (member.matrix.is_outer ? 64 : 1);
  return std::sqrt(sum);
}

double budget_for(std::span<const Fusion> fusions, double bits) {
  double weights = 0;
  double least = 0;
  for (const Fusion& fusion : fusions)
    std::tie(weights, least) = std::pair(weights + fusion.weights(), least + fusion.bits(0));
  if (least > bits * weights)
    throw value_error("{} bits are too few: these matrices need {:.2f} at least", bits,
                      std::ceil(100 * least / weights) / 100);
  return bits * weights;
}

// A sensitivity that was not measured is put in proportion to those that were.
void choose_rungs(std::span<Fusion> fusions, double budget) {
  double measured = 0;
  double usual = 0;
  for (const Fusion& fusion : fusions) {
    if (fusion.sensitivity)
      std::tie(measured, usual) = std::pair(measured + *fusion.sensitivity, usual + usual_sensitivity(fusion));
  }
  std::vector<std::vector<Rung>> ladders;
  for (const Fusion& fusion : fusions) {
    const double sensitivity =
        fusion.sensitivity.value_or(usual_sensitivity(fusion) * (usual > 0 ? measured / usual : 1));
    std::vector<Rung>& ladder = ladders.emplace_back();
    for (std::size_t rung = 0; rung < fusion.members[0].ladder.size(); ++rung)
      ladder.push_back({fusion.bits(rung), sensitivity * fusion.error(rung)});
  }
  const std::vector<std::size_t> rungs = allocate(ladders, budget);
  for (std::size_t i = 0; i < fusions.size(); ++i) fusions[i].rung = rungs[i];
}

}  // namespace

Outcome quantize(const checkpoints::Checkpoint& checkpoint, const std::vector<Matrix>& matrices, const Recipe& recipe,
                 const Keep& keep) {
  Algebra algebra(llm::chosen_device(recipe.device));
  Outcome outcome;
  std::optional<LayerwiseModel> model;
  if (recipe.calibrates && !matrices.empty()) try {
      model.emplace(algebra, checkpoint,
                    LLMOptions{.activations = algebra.is_on_cpu() ? "float32" : "auto", .ignore = recipe.ignore});
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::system) throw;
      if (recipe.document)
        throw Error(error.kind(), text("calibration needs a model that the engine runs, but {}", error.what()));
      outcome.obstacle = error.what();
    }
  std::vector<Fusion> fusions = fusions_of(matrices, recipe.ladder, model ? &*model : nullptr);
  std::erase_if(fusions, [&](const Fusion& fusion) {  // it keeps its name, so that the same pattern goes on ignoring it
    return model && !fusion.job && checkpoints::matches_any(fusion.members[0].matrix.name, recipe.ignore);
  });
  const std::optional<double> budget = recipe.bits ? std::optional(budget_for(fusions, *recipe.bits)) : std::nullopt;
  const std::size_t unread = std::ranges::count_if(fusions, [](const Fusion& fusion) { return !fusion.job; });
  if (unread == fusions.size()) model.reset();

  const std::size_t layers = model ? model->config().layers.size() : 0;
  std::size_t done = 0;
  const auto step = [&] { recipe.progress ? recipe.progress(done++, 2 * layers + unread + 1) : void(); };
  const auto keep_all = [&](const Weights& weights) {
    for (const auto& [module, weight] : weights) keep(module, weight);
  };
  step();
  if (model) {
    const Text tokens = text_for(*model, recipe);
    std::optional<Statistics> of_head = survey(*model, fusions, tokens.fitted, step);
    if (budget) choose_rungs(fusions, *budget);
    done = layers + 1;
    outcome = {std::ssize(tokens.fitted.tokens), std::ssize(tokens.held_out.tokens),
               round_in_sequence(*model, fusions, tokens, std::move(of_head), keep_all, step)};
  } else if (budget) {
    choose_rungs(fusions, *budget);
  }
  for (const Fusion& fusion : fusions) {
    if (fusion.job) continue;
    keep_all(fusion.rounded_at(fusion.rung, algebra));
    step();
  }
  return outcome;
}

}  // namespace bitlathe::calibration
