#include "jit/autotune.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <set>
#include <sstream>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "jit/scratch_copies.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"
#include "runtime/cache.hpp"
#include "runtime/queue/recording.hpp"

namespace bitlathe {
namespace {

constexpr int format_version = 1;
constexpr std::size_t most_candidates = 4096;
constexpr int fewest_rounds = 3;
constexpr int most_rounds = 25;
constexpr double enough_seconds = 0.05;  // of timing, for each candidate

struct Trial {
  Call call;
  const ir::Kernel* compiled = nullptr;
  std::optional<Error> failure = {};
  double best = std::numeric_limits<double>::infinity();
  double spent = 0;
};

Trial trial_of(Call call, const lang::Constants& constants) {
  call.constants = constants;
  return {std::move(call)};
}

template <typename Step>
void attempt(Trial& trial, const Step& step) {
  try {
    if (!trial.failure) step();
  } catch (const Error& error) {
    trial.failure = error;
  }
}

// Candidates that fail in the same way are listed together.
Error all_failed(const std::string& name, const std::vector<Trial>& trials) {
  std::map<std::string, std::vector<std::string>> causes;
  for (const Trial& trial : trials) causes[trial.failure->what()].push_back(lang::to_string(trial.call.constants));
  const auto show = [](const auto& cause) { return text("with {}:\n{}", join(cause.second, "; "), cause.first); };
  return {trials[0].failure->kind(), text("no candidate of {} can run\n{}", name, join(causes, "\n", show))};
}

void check_count(std::size_t count) {
  if (count == 0 || count > most_candidates)
    throw value_error("there are {} candidates to tune, but there must be 1 to {}", count, most_candidates);
}

void check_names(const Candidates& candidates, const lang::Signature& signature) {
  for (const lang::Constants& candidate : candidates) {
    for (const auto& [name, value] : candidate) {
      if (std::ranges::count(signature.constants, name) == 0)
        throw value_error("the kernel {} has no constant '{}' to tune", signature.name, name);
    }
  }
}

// Calls that agree on this share a ranking.
std::string situation_of(const Request& request, std::span<const Argument> arguments) {
  std::string situation = lang::to_string(request.constants);
  for (const Argument& argument : arguments) {
    situation += ';';
    if (argument.array() == nullptr) continue;
    for (const std::uint64_t extent : argument.array()->shape)
      situation += ' ' + std::to_string(extent == 0 ? 0 : std::bit_ceil(extent));
  }
  return situation;
}

std::string recipe_of(const UserKernel& kernel, const Device::Facts& facts, const std::string& situation,
                      const Candidates& candidates) {
  return text("tuning {} by {}\n{} {} {} {}\n{} {}\n{}\n{}", format_version, BITLATHE_VERSION, facts.model,
              facts.target.name, facts.processors, facts.cache_size, kernel.name, situation,
              join(candidates, "\n", lang::to_string),
              join(kernel.program, "\n", [](const auto& file) { return file->text; }));
}

double seconds_of(const UserKernel& kernel, const Call& call, const ScratchCopies& copies, Device& device) {
  const Executable& executable = kernel.executable(call, device);
  // A GPU replays the work, so there the reset is part of it, and adds the same to every candidate's time.
  const bool replays = device.facts.memory != "cpu";
  if (!replays) copies.reset(nullptr);
  return device.time([&](Stream stream) {
    if (replays) copies.reset(stream);
    executable.run(call.arguments, stream);
  });
}

// The candidates' numbers as text, fastest first. Those that failed come last.
std::string measure(const UserKernel& kernel, const Candidates& candidates, const Call& call, Device& device) {
  const std::string& name = kernel.signature(device.facts.target).name;
  const queue::Unrecorded at_once;
  if (device.is_capturing(call.stream)) {
    throw value_error("{} cannot be tuned while a CUDA graph is being captured; call it once with these shapes first",
                      name);
  }
  std::vector<Trial> trials;
  for (const lang::Constants& candidate : candidates) trials.push_back(trial_of(call, candidate));
  cpu::parallel_for(std::ssize(trials), [&](std::int64_t i) {
    attempt(trials[i], [&] { trials[i].compiled = &kernel.executable(trials[i].call, device).kernel(); });
  });
  std::vector<const ir::Kernel*> compiled;
  for (const Trial& trial : trials) {
    if (!trial.failure) compiled.push_back(trial.compiled);
  }

  const ScratchCopies copies(call.arguments, compiled, device, call.stream);
  for (Trial& trial : trials) {
    trial.call.arguments = copies.arguments();
    copies.reset(call.stream);
    attempt(trial, [&] { kernel.run(trial.call, device); });
  }
  device.synchronize(call.stream);
  if (std::ranges::all_of(trials, [](const Trial& trial) { return trial.failure.has_value(); }))
    throw all_failed(name, trials);

  for (int round = 0; round < most_rounds; ++round) {  // interleaved, so that a slow spell hits them all alike
    for (Trial& trial : trials) {
      if (trial.failure || (round >= fewest_rounds && trial.spent > enough_seconds)) continue;
      const double seconds = seconds_of(kernel, trial.call, copies, device);
      trial.best = std::min(trial.best, seconds);
      trial.spent += seconds;
    }
  }
  for (const Trial& trial : trials) {
    log(text("tuning {} with {}: {}", name, lang::to_string(trial.call.constants),
             trial.failure ? trial.failure->what() : text("{:.1f} us", trial.best * 1e6)));
  }
  std::vector<std::size_t> order(trials.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t i) { return trials[i].best; });
  return join(order, " ", [](std::size_t i) { return std::to_string(i); });
}

}  // namespace

Candidates product(const Candidates& candidates, const std::string& name, const std::vector<lang::Constant>& values) {
  if (values.empty()) throw value_error("{} has no values to try", name);
  check_count(candidates.size() * values.size());
  Candidates result;
  for (const lang::Constants& candidate : candidates) {
    if (candidate.contains(name)) throw value_error("{} is in a candidate, so it cannot also have a list", name);
    for (const lang::Constant& value : values) result.emplace_back(candidate)[name] = value;
  }
  return result;
}

Candidates overridden(const Candidates& candidates, const lang::Constants& given) {
  Candidates result;
  std::set<std::string> seen;
  for (const lang::Constants& candidate : candidates) {
    lang::Constants merged = given;
    merged.insert(candidate.begin(), candidate.end());
    if (seen.insert(lang::to_string(merged)).second) result.push_back(std::move(merged));
  }
  return result;
}

Autotuner::Autotuner(std::shared_ptr<const UserKernel> tuned, Candidates choices)
    : kernel(std::move(tuned)), candidates(std::move(choices)) {
  check_count(candidates.size());
}

const Candidates& Autotuner::ranking(const Call& call, Device& device) const {
  const Target& target = device.facts.target;
  const std::pair<const Device*, std::string> key(&device, situation_of(kernel->request(call, target), call.arguments));
  if (const auto lock = lock_registries(); rankings_.contains(key)) return rankings_[key];

  check_names(candidates, kernel->signature(target));
  Candidates ranked = overridden(candidates, call.constants);
  if (ranked.size() > 1 && !target.simulated) {
    const Candidates listed = std::exchange(ranked, {});
    const auto build = [&] { return measure(*kernel, listed, call, device); };
    std::istringstream order(cached(recipe_of(*kernel, device.facts, key.second, listed), build, "tuning"));
    for (std::size_t i = 0; order >> i && i < listed.size();) ranked.push_back(listed[i]);
    if (ranked.empty()) ranked = listed;
  }
  const auto lock = lock_registries();
  return rankings_.try_emplace(key, std::move(ranked)).first->second;
}

const lang::Constants& Autotuner::run(const Call& call, Device& device) const {
  std::vector<Trial> trials;
  for (const lang::Constants& candidate : ranking(call, device)) {
    Trial& trial = trials.emplace_back(trial_of(call, candidate));
    attempt(trial, [&] { kernel->run(trial.call, device); });
    if (!trial.failure) return candidate;
    // These two can come after the kernel has started, and then no other may run.
    const ErrorKind kind = trial.failure->kind();
    if (kind == ErrorKind::system || kind == ErrorKind::simulation) throw Error(*trial.failure);
  }
  throw all_failed(kernel->signature(device.facts.target).name, trials);
}

}  // namespace bitlathe
