// The plans that a model has made, and which of them serves a call.
#pragma once

#include <list>

#include "graph/bound_plan.hpp"
#include "graph/program.hpp"
#include "graph/segment.hpp"

namespace bitlathe::graph {

class Plans {
 public:
  struct Entry {
    Key form;
    std::unique_ptr<Segment> segment;
    Plan plan;
    BoundPlan bound = {};
  };

  struct Match {
    std::shared_ptr<Entry> entry;
    Point point;
  };

  // Nothing, if more of the program's inputs have turned out to be shaping. May throw NeedsCut.
  std::optional<Match> find(const Call& call, const Settings& settings);

  // The calls that plans were made for, in order. Plans that adopt them need no other kernels for the same calls.
  [[nodiscard]] const std::vector<Outline>& precedents() const { return precedents_; }
  void adopt(std::vector<Outline> precedents);

  // Those that run and those that pack weights.
  [[nodiscard]] Kernels all_kernels() const;

  Shared shared;
  Kernels kernels;  // that any of them has needed

 private:
  [[nodiscard]] Shape granules_for(const Outline& outline, std::size_t earlier, const Settings& settings) const;
  bool add(const Call& call, const Outline& outline, const Shape& granules, const Settings& settings);
  std::optional<Match> look_up(const Outline& outline);

  std::list<std::shared_ptr<Entry>> entries_;  // the latest first
  std::vector<Outline> precedents_;
  std::set<std::size_t> adopted_;  // among those, the ones that have no plan yet
};

}  // namespace bitlathe::graph
