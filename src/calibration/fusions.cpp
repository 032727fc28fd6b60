#include "calibration/fusions.hpp"

#include "base/support/error.hpp"
#include "calibration/error_feedback.hpp"
#include "checkpoints/choice.hpp"

namespace bitlathe::calibration {
namespace {

std::string family_of(const std::string& module) {
  if (const std::size_t at = module.find(".experts."); at != std::string::npos)
    return module.substr(0, at) + " experts";
  const std::string parent = module.substr(0, module.rfind('.'));
  if (checkpoints::matches_any(module, {"[qkv]_proj", "attn_[qkv]", "in_proj_*"})) return parent + " qkv";
  return checkpoints::matches_any(module, {"gate_proj", "up_proj", "ffn_gate*", "ffn_up*"}) ? parent + " gate and up"
                                                                                            : module;
}

// For each module that the model reads: its job, and which expert it is.
std::map<std::string, std::pair<std::size_t, std::int64_t>> places_in(const LayerwiseModel& model) {
  std::map<std::string, std::pair<std::size_t, std::int64_t>> places;
  for (std::size_t job = 0; job < model.jobs().size(); ++job) {
    const llm::LinearSource& source = model.jobs()[job].source;
    for (const llm::Projection& projection : source.projections) {
      if (!projection.has_experts_apart()) places[projection.name] = {job, 0};
      for (std::int64_t i = 0; i < source.experts && projection.has_experts_apart(); ++i)
        places[projection.of_expert(i)] = {job, i};
    }
  }
  return places;
}

double sum_over(const Fusion& fusion, const auto& for_each_weight) {
  double sum = 0;
  for (const Fusion::Member& member : fusion.members)
    sum += static_cast<double>(element_count(member.matrix.shape())) * for_each_weight(member);
  return sum;
}

// In a large group of integers, the least squared error comes from clipping the very weights that matter most. Without
// statistics to say so, that made real models worse than plain rounding.
bool is_better_unsearched(const Scheme& scheme) {
  return scheme.format.kind == Format::Kind::integer && scheme.format.bits > 2 && scheme.finest_group() > 64;
}

// Members that have the same inputs, or would have them for each expert of a stack. Without statistics there is one.
void round_together(std::span<const Fusion::Member* const> members, std::size_t rung, Algebra& algebra,
                    const Fusion::StatisticsOf& statistics, Weights& results) try {
  std::vector<Array> arrays;
  for (const Fusion::Member* member : members) arrays.push_back(member->matrix.open());
  const Scheme& scheme = members[0]->ladder.at(rung);
  if (!statistics && is_better_unsearched(scheme)) {
    results[members[0]->matrix.module] = source_of(quantize(arrays[0].view, scheme.format.name, scheme.group_size));
    return;
  }
  const bool are_stacks = arrays[0].view.shape.size() == 3;
  std::vector<std::vector<WeightSource>> pieces(members.size());
  for (std::int64_t expert = 0; expert < (are_stacks ? arrays[0].view.shape[0] : 1); ++expert) {
    FloatRows floats;
    for (const Array& array : arrays) {
      ArrayView& matrix = floats.emplace_back(are_stacks ? slice(array.view, expert, 1) : array.view);
      matrix.shape.erase(matrix.shape.begin(), matrix.shape.end() - 2);
      matrix.strides.erase(matrix.strides.begin(), matrix.strides.end() - 2);
    }
    const WeightSource all = rounded(algebra, floats, scheme,
                                     statistics ? std::optional(statistics(members[0]->expert + expert)) : std::nullopt,
                                     members[0]->matrix.is_outer);
    for (std::int64_t i = 0, first = 0; i < std::ssize(floats); first += floats[i++].shape[0])
      pieces[i].push_back(rows_of(all, first, floats[i].shape[0]));
  }
  for (std::size_t i = 0; i < members.size(); ++i)
    results[members[i]->matrix.module] = are_stacks ? stacked(std::move(pieces[i])) : pieces[i][0];
} catch (const Error& error) {
  const std::string names =
      join(members, " or ", [](const Fusion::Member* member) { return "'" + member->matrix.name + "'"; });
  throw Error(error.kind(), text("{} in '{}': {}", names, members[0]->matrix.entry.file, error.what()));
}

}  // namespace

double Fusion::weights() const {
  return sum_over(*this, [](const Member& /*member*/) { return 1; });
}

double Fusion::bits(std::size_t at) const {
  return sum_over(*this, [&](const Member& member) { return stored_bits(member.ladder.at(at)); });
}

double Fusion::error(std::size_t at) const {
  return sum_over(*this, [&](const Member& member) { return expected_error(member.ladder.at(at)); }) / weights();
}

Weights Fusion::rounded_at(std::size_t at, Algebra& algebra, const StatisticsOf& statistics) const {
  std::map<std::int64_t, std::vector<const Member*>> by_inputs;
  for (const Member& member : members)
    by_inputs[statistics ? member.expert : &member - members.data()].push_back(&member);
  Weights results;
  for (const auto& [number, together] : by_inputs) round_together(together, at, algebra, statistics, results);
  return results;
}

std::vector<Fusion> fusions_of(const std::vector<Matrix>& matrices, const Ladder& ladder, const LayerwiseModel* model) {
  const auto places = model != nullptr ? places_in(*model) : decltype(places_in(*model))();
  std::map<std::pair<std::optional<std::size_t>, std::string>, std::vector<Fusion::Member>> grouped;
  for (const Matrix& matrix : matrices) {
    Fusion::Member member{matrix, ladder(matrix)};
    if (member.ladder.empty()) continue;
    std::optional<std::size_t> job;
    for (const std::string& module : model != nullptr ? model->modules_of(matrix.module) : std::vector<std::string>{}) {
      if (const auto found = places.find(module); found != places.end()) std::tie(job, member.expert) = found->second;
    }
    grouped[{job, job ? "" : family_of(matrix.module)}].push_back(std::move(member));
  }
  std::vector<Fusion> fusions;
  for (auto& [key, members] : grouped) fusions.push_back({std::move(members), key.first});
  return fusions;
}

Fusion* fusion_of_job(std::span<Fusion> fusions, std::size_t job) {
  const auto found = std::ranges::find(fusions, std::optional(job), &Fusion::job);
  return found != fusions.end() ? &*found : nullptr;
}

}  // namespace bitlathe::calibration
