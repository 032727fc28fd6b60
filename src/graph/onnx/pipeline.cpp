#include "graph/onnx/pipeline.hpp"

#include <algorithm>

#include "base/support/error.hpp"
#include "graph/onnx/host_nodes.hpp"
#include "runtime/queue/recording.hpp"

namespace bitlathe::graph::onnx {

Pipeline::Pipeline(const File& file, const Body& body, Executor& executor, std::string label)
    : file_(&file), body_(&body), executor_(&executor), label_(std::move(label)) {
  for (std::size_t i = 0; i < body.nodes.size(); ++i) {
    for (const std::string& name : body.nodes[i].uses()) last_uses_[name] = i;
  }
  for (const Port& port : body.outputs) last_uses_[port.name] = body.nodes.size();
  stages_.push_back(stage_of(0, body.nodes.size(), true));
}

// The last stage gives all of the body's outputs, whichever made them.
Pipeline::Stage Pipeline::stage_of(std::size_t begin, std::size_t end, bool is_last) const {
  Excerpt excerpt{std::span(body_->nodes).subspan(begin, end - begin)};
  std::set<std::string> known;
  const auto use = [&](const std::string& name) {
    if (!file_->is_constant(name) && known.insert(name).second) excerpt.inputs.push_back(name);
  };
  for (const Node& node : excerpt.nodes) {
    std::ranges::for_each(node.uses(), use);
    known.insert(node.outputs.begin(), node.outputs.end());
    std::ranges::copy_if(node.outputs, std::back_inserter(excerpt.outputs), [&](const std::string& name) {
      return !is_last && !name.empty() && last_uses_.at(name) >= end;
    });
  }
  for (const Port& port : is_last ? body_->outputs : std::vector<Port>{}) use(excerpt.outputs.emplace_back(port.name));
  const std::string label = text("{} {} {} {}", label_, begin, end, is_last);
  return {begin, end, excerpt, {label, excerpt.inputs, std::bind_front(import, std::cref(*file_), excerpt)}};
}

// A node that needs a cut though it comes first is one for the host.
Pipeline::Stages::iterator Pipeline::cut(Stages::iterator stage, const NeedsCut& need) {
  if (need.node == 0 && (stage->begin == stage->end || !HostNode::can_run(stage->excerpt.nodes[0])))
    throw value_error("a shape depends on '{}', which takes too long to work out", need.name);
  const std::size_t middle = stage->begin + std::max<std::size_t>(need.node, 1);
  Stages halves;
  Stage& first = halves.emplace_back(stage_of(stage->begin, middle, false));
  halves.push_back(stage_of(middle, stage->end, std::next(stage) == stages_.end()));
  first.is_on_host = need.node == 0;
  if (first.is_on_host) {
    for (const auto& [name, attribute] : first.excerpt.nodes[0].attributes) {
      if (attribute.body)
        first.subgraphs[name] =
            std::make_unique<Pipeline>(*file_, *attribute.body, *executor_, first.program.label + name);
    }
    for (const std::string& name : first.excerpt.nodes[0].inputs) {
      if (file_->is_constant(name)) first.constants[name] = constant_named(*file_, name);
    }
  }
  if (first_cut_.empty()) first_cut_ = need.name;
  const auto result = halves.begin();
  stages_.splice(stages_.erase(stage), halves);
  return result;
}

std::vector<Input> Pipeline::inputs_of(const Stage& stage, const Values& values) {
  std::vector<Input> inputs;
  inputs.reserve(stage.excerpt.inputs.size());
  for (const std::string& name : stage.excerpt.inputs) {
    if (name == random_input) drawn_ = {generators_[0](), generators_[1]()};
    inputs.emplace_back(name == random_input ? ArrayView{drawn_.data(), DType::int64, {2}, {1}} : values.at(name).view);
  }
  return inputs;
}

std::vector<Array> Pipeline::run_on_host(const Stage& stage, const Values& values, const RunOptions& options) {
  const Node& node = stage.excerpt.nodes[0];
  HostNode host{&node, executor_->settings.device, options};
  for (const std::string& name : node.inputs) {
    const Values& source = stage.constants.contains(name) ? stage.constants : values;
    host.inputs.push_back(name.empty() ? std::nullopt : std::optional(source.at(name)));
  }
  Values captured;
  for (const std::string& name : node.captures) {
    if (values.contains(name)) captured[name] = values.at(name);
  }
  host.run_subgraph = [&](const std::string& attribute, const std::vector<Array>& arguments) {
    if (!stage.subgraphs.contains(attribute)) throw value_error("its attribute '{}' must be a graph", attribute);
    Pipeline& inner = *stage.subgraphs.at(attribute);
    if (arguments.size() != inner.body_->inputs.size())
      throw value_error("its graph takes {} inputs, not {}", inner.body_->inputs.size(), arguments.size());
    Values given = captured;
    for (std::size_t i = 0; i < arguments.size(); ++i) given[inner.body_->inputs[i].name] = arguments[i];
    return inner.run(std::move(given), options);
  };
  try {
    std::vector<Array> all = host.run();
    if (all.size() < node.outputs.size()) throw value_error("its graph has too few outputs");
    std::vector<Array> used;
    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      if (!node.outputs[i].empty()) used.push_back(std::move(all[i]));
    }
    return used;
  } catch (const Error& error) {
    throw at_node(node, error);
  }
}

std::vector<Array> Pipeline::run(Values values, const RunOptions& options) {
  const RunOptions between{options.stream, RunOptions::Home::scratch, RunOptions::Ending::checks, {}, {}, options.pool};
  for (auto stage = stages_.begin();;) try {
      if (queue::is_recording() && stages_.size() > 1)
        throw value_error("what follows depends on the values of '{}', so this cannot be recorded", first_cut_);
      if (std::next(stage) == stages_.end()) return executor_->run(stage->program, inputs_of(*stage, values), options);
      std::vector<Array> results = !stage->is_on_host
                                       ? executor_->run(stage->program, inputs_of(*stage, values), between)
                                       : run_on_host(*stage, values, between);
      for (const std::string& name : stage->excerpt.inputs) {
        if (last_uses_.at(name) < stage->end) values.erase(name);
      }
      for (std::size_t i = 0; i < results.size(); ++i) values[stage->excerpt.outputs[i]] = std::move(results[i]);
      ++stage;
    } catch (const NeedsCut& need) {
      stage = cut(stage, need);
    }
}

bool Pipeline::prepare(const Values& values) try {
  Stage& first = stages_.front();
  return !first.is_on_host && executor_->prepare(first.program, inputs_of(first, values)) && stages_.size() == 1;
} catch (const NeedsCut& need) {
  cut(stages_.begin(), need);
  return prepare(values);
}

}  // namespace bitlathe::graph::onnx
