#include "bundling/rehearsal.hpp"

#include <sys/mman.h>

#include <atomic>

#include "base/support/error.hpp"
#include "compiler/codegen/codegen.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"
#include "runtime/binary.hpp"

namespace bitlathe::bundle {
namespace {

class Idle final : public Executable {
 public:
  using Executable::Executable;

 private:
  void start(Launch& /*launch*/, Stream /*stream*/) const override {}
};

Device::Facts facts_for(const Target& target) {
  static std::atomic<int> count;
  const std::string name = text("{} (rehearsal {})", target.name, ++count);
  const bool has_own_arrays = target.family == Family::cuda || target.family == Family::hip;
  return {name, has_own_arrays ? name : "cpu", "", target.architecture(), target, usual_processors(target)};
}

}  // namespace

Rehearsal::Rehearsal(const Target& target, TuningTable tuned) : Device(facts_for(target)), tuned_(std::move(tuned)) {}

// Only a CPU's model writes any of it.
Buffer Rehearsal::allocate(std::int64_t size) {
  void* memory = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw system_error("there are no addresses left for {} bytes", size);
  return {memory, [size](void* own) { munmap(own, size + 1); }};
}

GpuPlan Rehearsal::choose(const PlanQuestion& question) {
  GpuPlan plan = question.plans(facts.target).at(0);
  if (const auto tuned = tuned_.find(problem_key(*question.weight, segment_of(question.tokens)));
      tuned != tuned_.end()) {
    if (const GpuPlan led = question.plans(facts.target, tuned->second).at(0); led.kernel == tuned->second.kernel)
      plan = led;
  }
  executable(question.request(question.spare_plan(facts.target)));
  const std::scoped_lock lock(mutex_);
  choices_.emplace(question.key(facts.target), to_string(plan));
  return plan;
}

// The library has its own kernels for a CPU already.
std::unique_ptr<Executable> Rehearsal::load(const Request& request) {
  const bool is_library = !request.module.empty();
  if (is_library && facts.target.family == Family::cpu)
    return std::make_unique<Idle>(request.lowered(facts.target, lang::Portion::launch), facts.memory);
  ir::Kernel kernel = request.lowered(facts.target);
  const std::string source = codegen::source(kernel, facts.target);
  const Entry entry{facts.target.name,
                    false,
                    is_library ? text("{}.{}", request.module, kernel.name) : kernel.name,
                    is_library ? digest(request.key()) : "",
                    digest(source),
                    ""};
  const std::scoped_lock lock(mutex_);
  for (const bool is_portable : {false, true}) {
    Entry form = entry;
    form.is_portable = is_portable;
    if (is_portable ? has_portable_form(facts.target) : !facts.target.has("spirv")) sources_[form] = source;
  }
  return std::make_unique<Idle>(std::move(kernel), facts.memory);
}

void Rehearsal::add_to(Draft& draft, const std::function<void(std::size_t, std::size_t)>& progress) {
  const std::vector<std::pair<Entry, std::string>> jobs(sources_.begin(), sources_.end());
  std::size_t done = 0;
  cpu::parallel_for(std::ssize(jobs), [&](std::int64_t i) {
    const auto& [entry, source] = jobs[i];
    std::string code =
        entry.is_portable ? portable_form_of(source, facts.target) : binary_of(source, facts.target).code;
    const std::scoped_lock lock(mutex_);
    draft.add_kernel(entry, std::move(code));
    progress(++done, jobs.size());
  });
  draft.contents.choices.merge(choices_);
}

}  // namespace bitlathe::bundle
