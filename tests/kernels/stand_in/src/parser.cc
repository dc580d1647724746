// Parses the PTX that NVRTC and XLA write. The real compilers have accepted it, so little is
// checked.
#include <algorithm>
#include <cstring>

#include "ptx.h"

namespace ptx {
namespace {

using std::string;

bool StartsWith(const char* text, const char* prefix) {
  return strncmp(text, prefix, strlen(prefix)) == 0;
}

// Words and single marks, without comments, strings and debug lines. The last token is empty.
std::vector<string> Tokenize(const char* at) {
  auto is_in_word = [](char c) {
    return isalnum(c) || c == '_' || c == '$' || c == '%' || c == '.';
  };
  std::vector<string> tokens;
  while (*at) {
    if (isspace(*at)) {
      ++at;
    } else if (StartsWith(at, "//") || StartsWith(at, ".file") ||
               (StartsWith(at, ".loc") && isspace(at[4]))) {
      at += strcspn(at, "\n");
    } else if (StartsWith(at, "/*")) {
      at = strstr(at, "*/") + 2;
    } else if (*at == '"') {
      at = strchr(at + 1, '"') + 1;
    } else if (is_in_word(*at)) {
      const char* start = at;
      while (is_in_word(*at) || StartsWith(at, "::")) at += *at == ':' ? 2 : 1;
      tokens.emplace_back(start, at);
    } else {
      tokens.emplace_back(1, *at++);
    }
  }
  tokens.emplace_back();
  return tokens;
}

// "ld.global.L1::evict_last.f32" gives ld, global, L1 and f32.
std::vector<string> SplitAtDots(const string& word) {
  std::vector<string> parts;
  for (size_t start = 0, end; start < word.size(); start = end + 1) {
    end = std::min(word.find('.', start), word.size());
    if (end > start)
      parts.push_back(word.substr(start, std::min(end, word.find(':', start)) - start));
  }
  return parts;
}

Type TypeNamed(const string& word) {
  if (word == "pred") return {Type::kUnsigned, 1};
  if (word == "bf16" || word == "bf16x2") return {Type::kBfloat, 16, word == "bf16" ? 1 : 2};
  if (word == "f16x2") return {Type::kFloat, 16, 2};
  if (word.size() < 2 || !strchr("busf", word[0]) ||
      word.find_first_not_of("0123456789", 1) != string::npos)
    return {};
  return {word[0] == 's'   ? Type::kSigned
          : word[0] == 'f' ? Type::kFloat
                           : Type::kUnsigned,
          atoi(word.c_str() + 1)};
}

// Floats are written as their bits, after 0f or 0d.
Bits Number(const string& word) {
  const bool is_float = word.size() > 2 && word[0] == '0' && strchr("fFdD", word[1]);
  return is_float ? strtoull(word.c_str() + 2, nullptr, 16) : strtoull(word.c_str(), nullptr, 0);
}

class Parser {
 public:
  Parser(const char* text, void* (*allocate)(size_t), Module* module)
      : tokens_(Tokenize(text)), allocate_(allocate), module_(*module) {
    int next = 0;
    for (string name : {"%tid", "%ntid", "%ctaid", "%nctaid"}) {
      for (string axis : {".x", ".y", ".z"}) scopes_[0][name + axis].reg = next++;
    }
    scopes_[0]["%laneid"].reg = next++;
    scopes_[0]["_"].reg = next++;
    scopes_[0]["WARP_SZ"].value = 32;
  }

  void ParseModule() {
    while (!Peek().empty()) {
      int linkage = 0;
      while (Peek(linkage) == ".visible" || Peek(linkage) == ".extern" || Peek(linkage) == ".weak")
        ++linkage;
      if (Peek(linkage) == ".entry" || Peek(linkage) == ".func") {
        at_ += linkage;
        ParseFunction(Next() == ".entry");
      } else if (Accept(".version") || Accept(".address_size") || Accept(".target") ||
                 Accept(",")) {
        Next();
      } else if (Accept(".section")) {
        while (Next() != "}") continue;
      } else if (!Accept(";") && !Accept(".pragma")) {
        if (Peek()[0] != '.') Fail("can't parse " + Peek());
        ParseDeclaration();
      }
    }
  }

 private:
  // What the words before a variable's name say.
  struct Attributes {
    string space;
    Type type;
    int alignment = 1, vector = 1;
    bool is_extern = false;
  };

  const string& Peek(int ahead = 0) const { return tokens_.at(at_ + ahead); }
  const string& Next() { return tokens_.at(at_++); }
  bool Accept(const char* token) { return Peek() == token && ++at_; }

  Operand ParseOperand() {
    Operand operand;
    if (Accept("{") || Accept("(")) {
      for (; !Accept("}") && !Accept(")"); Accept(",")) operand.list.push_back(ParseOperand());
    } else if (Accept("[")) {
      operand = ParseOperand();
      Accept("]");
    } else if (Accept("!")) {
      operand = ParseOperand();
      operand.is_negated = true;
    } else if (Accept("-")) {
      operand.value = -Number(Next());
    } else if (isdigit(Peek()[0])) {
      operand.value = Number(Next());
    } else {
      operand = Lookup(Next());
      if (Accept("+")) operand.value += ParseOperand().value;
      if (Accept("|")) {  // Two results.
        Operand both;
        both.list = {operand, ParseOperand()};
        return both;
      }
    }
    return operand;
  }

  // A name that no scope has is a label or a function.
  Operand Lookup(const string& name) const {
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (auto found = scope->find(name); found != scope->end()) return found->second;
    }
    Operand unknown;
    unknown.name = name;
    return unknown;
  }

  Attributes ParseAttributes() {
    Attributes found;
    while (Peek()[0] == '.') {
      for (const string& word : SplitAtDots(Next())) {
        if (word == "align") {
          const int alignment = Number(Next());
          if (found.type.bits == 0) found.alignment = alignment;  // Later, it is a pointee's.
        } else if (word == "extern") {
          found.is_extern = true;
        } else if (word == "v2" || word == "v4") {
          found.vector = word[1] - '0';
        } else if (TypeNamed(word).bits > 0) {
          found.type = TypeNamed(word);
        } else if (found.space.empty() && word != "visible" && word != "weak" && word != "common") {
          found.space = word;
        }
      }
    }
    return found;
  }

  void DeclareRegisters(const string& name) {
    if (!Accept("<")) {
      scopes_.back()[name].reg = module_.registers++;
      return;
    }
    for (int i = 0, count = Number(Next()); i < count; ++i)
      scopes_.back()[name + std::to_string(i)].reg = module_.registers++;
    Accept(">");
  }

  Variable DeclareMemory(const string& name, const Attributes& is, Function* kernel) {
    int size = is.type.bytes() * is.vector;
    const int alignment = std::max(is.alignment, size);
    for (; Accept("["); Accept("]")) size *= Peek() == "]" ? 0 : Number(Next());
    auto place_after = [&](int& used) {
      const int start = (used + alignment - 1) / alignment * alignment;
      used = start + size;
      return start;
    };
    Operand& operand = scopes_.back()[name];
    if (is.space == "shared") {
      operand.value = is.is_extern ? kDynamicSharedStart : place_after(shared_bytes_);
    } else if (kernel != nullptr) {
      operand.value = place_after(kernel->parameter_bytes);
    } else if (is.space == "local" || is.space == "param") {
      operand.value = place_after(module_.local_bytes);
      operand.is_in_frame = true;
    } else {
      char* memory = static_cast<char*>(allocate_(size));
      operand.value = reinterpret_cast<Bits>(memory);
      module_.globals[name] = {operand.value, size};
      if (Accept("=")) {
        const Operand initial = ParseOperand();
        for (const Operand& element : initial.list.empty() ? std::vector{initial} : initial.list) {
          memory = static_cast<char*>(mempcpy(memory, &element.value, is.type.bytes()));
        }
      }
    }
    return {operand.value, size};
  }

  // Declares one variable or several, and gives the last. With `kernel`, it is a parameter of that.
  Variable ParseDeclaration(Function* kernel = nullptr) {
    const Attributes attributes = ParseAttributes();
    Variable last = {};
    do {
      if (attributes.space == "reg") {
        DeclareRegisters(Next());
      } else {
        last = DeclareMemory(Next(), attributes, kernel);
      }
    } while (Peek() == "," && Peek(1)[0] != '.' && Accept(","));
    return last;
  }

  void ParseInstruction() {
#define NAMED_OPCODE(name) {#name, op_##name},
#define NAMED_MODIFIER(name) {#name, mod_##name},
    static const std::map<string, Opcode> opcodes = {PTX_OPCODES(NAMED_OPCODE)};
    static const std::map<string, Modifier> modifiers = {PTX_MODIFIERS(NAMED_MODIFIER)};
    Instruction instruction;
    const size_t first = at_;
    if (Accept("@")) instruction.guard = ParseOperand();
    const std::vector<string> words = SplitAtDots(Next());
    instruction.opcode = opcodes.count(words[0]) ? opcodes.at(words[0]) : op_unknown;
    for (size_t i = 1; i < words.size(); ++i) {
      if (const Type type = TypeNamed(words[i]); type.bits > 0) {
        (instruction.type.bits > 0 ? instruction.source_type : instruction.type) = type;
      } else if (modifiers.count(words[i])) {
        instruction.modifiers |= uint64_t{1} << modifiers.at(words[i]);
      }
    }
    for (; !Accept(";"); Accept(",")) instruction.operands.push_back(ParseOperand());
    for (size_t i = first; i < at_; ++i) instruction.text += tokens_[i] + " ";
    module_.code.push_back(std::move(instruction));
  }

  void ParseBody() {
    const size_t start = module_.code.size(), outer_scopes = scopes_.size();
    std::map<string, int> labels;
    std::map<string, std::vector<string>> jump_tables;
    do {
      if (Accept("{")) {
        scopes_.emplace_back();
      } else if (Accept("}")) {
        scopes_.pop_back();
      } else if (Accept(".pragma") || Accept(";")) {
        continue;
      } else if (Peek(1) == ":") {
        const string& label = Next();
        Accept(":");
        labels[label] = module_.code.size();
        if (!Accept(".branchtargets")) continue;
        for (; !Accept(";"); Accept(",")) jump_tables[label].push_back(Next());
      } else if (Peek()[0] == '.') {
        ParseDeclaration();
      } else {
        ParseInstruction();
      }
    } while (scopes_.size() > outer_scopes);
    module_.code.push_back({op_ret});
    for (size_t i = start; i < module_.code.size(); ++i) {
      Instruction& jump = module_.code[i];
      if (jump.opcode == op_bra) jump.target = labels.at(jump.operands[0].name);
      if (jump.opcode != op_brx) continue;
      for (const string& label : jump_tables.at(jump.operands[1].name))
        jump.operands[1].list.emplace_back().value = labels.at(label);
    }
  }

  void ParseFunction(bool is_kernel) {
    Function function = {"", &module_};
    const int shared_outside = shared_bytes_;
    auto parse_list = [&](std::vector<Variable>& list) {
      if (!Accept("(")) return;
      for (; !Accept(")"); Accept(","))
        list.push_back(ParseDeclaration(is_kernel ? &function : nullptr));
    };
    scopes_.emplace_back();
    parse_list(function.results);
    function.name = Next();
    parse_list(function.parameters);
    while (Peek() != "{" && Peek() != ";") {
      if (const string& word = Next(); word != ".maxntid" && word != ".reqntid") continue;
      function.most_threads = Number(Next());
      while (Accept(",")) function.most_threads *= Number(Next());
    }
    if (!Accept(";")) {  // Otherwise it is only declared.
      function.start = module_.code.size();
      ParseBody();
      function.shared_bytes = shared_bytes_;
      if (is_kernel) shared_bytes_ = shared_outside;
      module_.functions[function.name] = function;
    }
    scopes_.pop_back();
  }

  const std::vector<string> tokens_;
  void* (*const allocate_)(size_t);
  Module& module_;
  size_t at_ = 0;
  int shared_bytes_ = 0;
  std::vector<std::map<string, Operand>> scopes_{1};
};

}  // namespace

void Parse(const char* text, void* (*allocate)(size_t), Module* module) {
  Parser(text, allocate, module).ParseModule();
}

}  // namespace ptx
