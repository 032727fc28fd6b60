#pragma once

#include <string>
#include <vector>

namespace bitlathe::checkpoints {

// Whether a shell pattern fits the name, or what follows one of its dots.
bool matches_any(const std::string& name, const std::vector<std::string>& patterns);

// Which of a model's linear modules to quantize, by such patterns.
// With no `only` it is all but the embeddings, the output layer and the routers. A pattern must match something.
std::vector<std::string> chosen_modules(std::vector<std::string> modules, const std::vector<std::string>& only,
                                        const std::vector<std::string>& skip);

}  // namespace bitlathe::checkpoints
