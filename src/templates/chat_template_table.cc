// The templates of each dialect. Models were trained on these exact words, so every space counts.
#include "templates/chat_template.h"

namespace shardfit {
namespace {

Slot bos() { return {"", Slot::Kind::kBos}; }
Slot eos() { return {"", Slot::Kind::kEos}; }
Slot token(const char* text) { return {text, Slot::Kind::kToken}; }

constexpr const char* kHelpful = "You are a helpful assistant.";
constexpr const char* kQwenSystem = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.";
constexpr const char* kLlama2System =
    "You are a helpful, respectful and honest assistant. Always answer as helpfully as possible, while being safe. "
    "Your answers should not include any harmful, unethical, racist, sexist, toxic, dangerous, or illegal content. "
    "Please ensure that your responses are socially unbiased and positive in nature.\n\n"
    "If a question does not make any sense, or is not factually coherent, explain why instead of answering something "
    "not correct. If you don't know the answer to a question, please don't share false information.";
constexpr const char* kMistralSmallSystem =
    "You are Mistral Small 3, a Large Language Model (LLM) created by Mistral AI, a French startup headquartered in "
    "Paris.\nYour knowledge base was last updated on 2023-10-01. The current date is {iso_date}.\n\n"
    "When you're not sure about some information, you say that you don't have the information and don't make up "
    "anything.\nIf the user's question is not clear, ambiguous, or does not provide enough context for you to "
    "accurately answer the question, you do not try to answer it right away and you rather ask the user to clarify "
    "their request (e.g. \"What are some good restaurants around me?\" => \"Where are you?\" or \"When is the next "
    "flight to Tokyo\" => \"Where do you travel from?\")";
constexpr const char* kMimoSystem = "You are MiMo, an AI assistant developed by Xiaomi.";
constexpr const char* kCoderRefusal =
    ", and you only answer questions related to computer science. For politically sensitive questions, security and "
    "privacy issues, and other non-computer science questions, you will refuse to answer";
constexpr const char* kQwqSystem = "You are a helpful and harmless assistant. You are Qwen developed by Alibaba. ";
constexpr const char* kChatGpt = "You are ChatGPT, a large language model trained by OpenAI.";

// A format in which each message is `open`, the role, `middle`, the text, `end` and `gap`.
struct Roles {
  std::string open;
  std::string middle;
  std::string end;
  std::string gap;
  std::vector<std::string> markers;  // The last is the signature.
  std::string assistant = "assistant";

  std::string header() const { return open + assistant + middle; }
  std::string message(const std::string& role, const std::string& text = "{x}") const {
    return open + role + middle + text + end + gap;
  }
  Slots prompt(const std::string& role, const std::string& text = "{x}") const {
    return {message(role, text) + header()};
  }
  Slots tool_response() const { return prompt("user", "<tool_response>\n{x}\n</tool_response>"); }

  ChatTemplate shared() const {
    return {.system = {message("system")},
            .user = prompt("user"),
            .answer_header = header(),
            .markers = markers,
            .signature = markers.back(),
            .stops = {end}};
  }
  ChatTemplate turns() const {
    ChatTemplate chat = shared();
    chat.assistant = {"{x}" + end + gap};
    chat.replaces_eos = true;
    return chat;
  }
  ChatTemplate joined() const {
    ChatTemplate chat = shared();
    chat.separator = {end + gap};
    chat.suffix = {end};
    chat.tool_style = ToolStyle::kNone;
    chat.before_calls = "";
    return chat;
  }
};

Roles chatml() { return {"<|im_start|>", "\n", "<|im_end|>", "\n", {"<|im_end|>", "<|im_start|>"}}; }
Roles llama3() {
  return {"<|start_header_id|>",
          "<|end_header_id|>\n\n",
          "<|eot_id|>",
          "",
          {"<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"}};
}
Roles gemma() {
  return {"<start_of_turn>", "\n", "<end_of_turn>", "\n", {"<end_of_turn>", "<start_of_turn>"}, "model"};
}
Roles phi3() { return {"<|", "|>\n", "<|end|>", "\n", {"<|user|>", "<|assistant|>", "<|end|>"}}; }
Roles phi4_mini() { return {"<|", "|>", "<|end|>", "", phi3().markers}; }
Roles phi4() { return {"<|im_start|>", "<|im_sep|>", "<|im_end|>", "", {"<|im_end|>", "<|im_start|>", "<|im_sep|>"}}; }
Roles granite() {
  return {"<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>", "\n", {"<|end_of_text|>", "<|start_of_role|>"}};
}

ChatTemplate ernie() {
  return {.prefix = {"<|begin_of_sentence|>"},
          .system = {"{x}\n"},
          .user = {"User: {x}\nAssistant: "},
          .answer_header = "Assistant: ",
          .markers = {"<|begin_of_sentence|>", "<|end_of_sentence|>"},
          .signature = "User: ",
          .stops = {"<|end_of_sentence|>"}};
}

// gpt-oss's. An answer names its channel, and a thought is a message in the channel "analysis".
ChatTemplate harmony() {
  const std::string open = "<|channel|>analysis<|message|>";
  const std::string close = "<|end|><|start|>assistant<|channel|>final<|message|>";
  return {.user = {"<|start|>user<|message|>{x}<|end|><|start|>assistant"},
          .answer_header = "<|start|>assistant",
          .thought = {open, close, open + close},
          .markers = {"<|start|>", "<|message|>", "<|end|>", "<|channel|>"},
          .signature = "<|channel|>"};
}

ChatTemplate deepseek() {
  return {.user = {"<｜User｜>{x}<｜Assistant｜>"},
          .answer_header = "<｜Assistant｜>",
          .markers = {"<｜User｜>", "<｜Assistant｜>"},
          .signature = "<｜Assistant｜>"};
}

// Neither dialect has it. `user` and `separator` frame each turn of a row that has several.
ChatTemplate chatglm6b() {
  return {.name = "chatglm6b",
          .assembly = Assembly::kOnePrefix,
          .system = {"{x}\n"},
          .user = {"[Round {round0}]\n问：{x}\n答："},
          .assistant = {token("[gMASK]"), token("<sop>")},
          .between_results = "\n",
          .markers = {"[gMASK]", "<sop>"},
          .signature = "[gMASK]<sop>",
          .separator = {"\n"},
          .suffix = {eos()}};
}

// Each entry is the current `chat` under a name, so a family's later entries list only what they change.
class Table {
 public:
  ChatTemplate chat;

  void add(const char* name) {
    entries_.push_back(chat);
    entries_.back().name = name;
  }
  std::vector<ChatTemplate> take() { return std::move(entries_); }

 private:
  std::vector<ChatTemplate> entries_;
};

std::string coder_system(const char* model_and_maker, const char* end) {
  return std::string("You are an AI programming assistant, utilizing the ") + model_and_maker + kCoderRefusal + end;
}

// Of the models that others trained in the shape of Llama, Mistral or Qwen.
void add_llama_factory_relatives(Table& table) {
  ChatTemplate& chat = table.chat;
  const Slots until_eos = {"{x}", eos()};
  chat = chatml().turns();
  chat.replaces_eos = false;
  table.add("yi");
  chat.observation = chatml().prompt("tool");
  chat.default_system = "You are OpenCoder, created by OpenCoder Team.";
  table.add("opencoder");
  Roles roles = chatml();
  roles.assistant = "answer";
  chat = roles.turns();
  chat.user = roles.prompt("question");
  chat.replaces_eos = false;
  chat.default_system =
      "You are an AI assistant named Sailor created by Sea AI Lab. Your answer should be friendly, unbiased, faithful, "
      "informative and detailed.";
  table.add("sailor");
  roles = chatml();
  roles.gap = "\n\n";
  chat = roles.turns();
  chat.observation = roles.prompt("tool");
  chat.replaces_eos = false;
  chat.default_system = "<global_setting>\nthink_mode=True\n</global_setting>";
  table.add("ernie");

  chat = {.prefix = {bos()},
          .system = {"{x}\n\n"},
          .user = {"User: {x}\n\nAssistant:"},
          .answer_header = "Assistant:",
          .assistant = until_eos,
          .signature = "User: "};
  table.add("deepseek");
  chat = {.prefix = {bos()},
          .user = {"### Instruction:\n{x}\n### Response:"},
          .answer_header = "### Response:",
          .assistant = {"\n{x}\n<|EOT|>\n"},
          .default_system = coder_system("DeepSeek Coder model, developed by DeepSeek Company", ".\n"),
          .markers = {"<|EOT|>"},
          .signature = "### Instruction:"};
  table.add("deepseekcoder");
  chat = {.system = {bos(), "system\n{x}", eos()},
          .user = {bos(), "user\n{x}", eos(), bos(), "assistant\n"},
          .answer_header = "assistant\n",
          .assistant = until_eos,
          .default_system = coder_system("Seed-Coder model, developed by ByteDance Seed", ".\n\n")};
  table.add("seed_coder");
  chat = {.prefix = {bos()},
          .user = {"<用户>{x}<AI>"},
          .answer_header = "<AI>",
          .assistant = until_eos,
          .signature = "<AI>"};
  table.add("cpm");

  chat = {.user = {"USER: {x} ASSISTANT:"},
          .answer_header = " ASSISTANT:",
          .assistant = until_eos,
          .default_system =
              "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, "
              "detailed, and polite answers to the user's questions.",
          .signature = "USER:"};
  table.add("vicuna");
  chat = {.user = {"Human: {x} Assistant:"},
          .answer_header = " Assistant:",
          .assistant = until_eos,
          .default_system =
              "以下是用户和人工智能助手之间的对话。用户以Human开头，人工智能助手以Assistant开头，"
              "会对人类提出的问题给出有帮助、高质量、详细和礼貌的回答，"
              "并且总是拒绝参与与不道德、不安全、有争议、政治敏感等相关的话题、问题和指示。\n",
          .signature = "Human: "};
  table.add("xuanyuan");
  chat = {.system = {"<|system|>\n{x}", eos()},
          .user = {"<|user|>\n{x}", eos(), "<|assistant|>\n"},
          .answer_header = "<|assistant|>\n",
          .assistant = until_eos,
          .default_system = "You are Zephyr, a helpful assistant.",
          .signature = "<|assistant|>"};
  table.add("zephyr");
  chat = {.prefix = {bos()},
          .user = {"GPT4 Correct User: {x}", eos(), "GPT4 Correct Assistant:"},
          .answer_header = "GPT4 Correct Assistant:",
          .assistant = until_eos,
          .signature = "GPT4 Correct"};
  table.add("openchat");
  roles = llama3();
  roles.assistant = "GPT4 Correct Assistant";
  chat.user = roles.prompt("GPT4 Correct User");
  chat.answer_header = roles.header();
  chat.markers = roles.markers;
  chat.stops = {roles.end};
  table.add("openchat-3.6");

  chat = {.system = {"### System:\n{x}\n\n"},
          .user = {"### User:\n{x}\n\n### Assistant:\n"},
          .answer_header = "### Assistant:\n",
          .signature = "### User:",
          .efficient_eos = true};
  table.add("solar");
  chat = {.prefix = {bos()}, .user = {"[INST] {x} [/INST] "}, .signature = "[INST]", .efficient_eos = true};
  table.add("breeze");
  chat = {.assistant = {"{x}\n\n"}, .efficient_eos = true};
  table.add("fewshot");
}

std::vector<ChatTemplate> llama_factory_templates() {
  Table table;
  ChatTemplate& chat = table.chat;
  table.add("empty");
  chat = {.system = {"System: {x}", eos(), "\n"},
          .user = {"Human: {x}", eos(), "\nAssistant:"},
          .answer_header = "Assistant:",
          .assistant = {"{x}", eos(), "\n"},
          .signature = "Human: "};
  table.add("default");
  chat = {.user = {"### Instruction:\n{x}\n\n### Response:\n"},
          .answer_header = "### Response:\n",
          .assistant = {"{x}", eos(), "\n\n"},
          .default_system =
              "Below is an instruction that describes a task. Write a response that appropriately completes the "
              "request.\n\n",
          .signature = "### Instruction:"};
  table.add("alpaca");

  chat = chatml().turns();
  chat.observation = chatml().prompt("tool");
  chat.stops.emplace_back("<|im_start|>");
  table.add("chatml");
  chat.default_system = "Du bist ein freundlicher und hilfsbereiter KI-Assistent.";
  table.add("chatml_de");
  chat = chatml().turns();
  chat.replaces_eos = false;
  table.add("smollm");
  chat.default_system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face.";
  table.add("smollm2");
  chat = chatml().turns();
  chat.observation = chatml().tool_response();
  chat.tool_style = ToolStyle::kQwen;
  chat.default_system = kQwenSystem;
  table.add("qwen");
  chat.default_system = kHelpful;
  table.add("qwen2_vl");
  chat.default_system = "";
  table.add("qwen3_nothink");
  table.add("qwen3_vl_nothink");
  chat.thinking = Thinking::kHybrid;
  table.add("qwen3");
  table.add("qwen3_vl");
  chat.default_system = kMimoSystem;
  table.add("mimo_vl");
  chat.default_system = "";
  chat.tool_style = ToolStyle::kQwen35;
  chat.before_calls = "\n\n";
  table.add("qwen3_5");
  table.add("qwen3_6");
  chat.thinking = Thinking::kNone;
  table.add("qwen3_5_nothink");
  table.add("qwen3_6_nothink");
  chat = chatml().turns();
  chat.prefix = {bos()};
  chat.observation = chatml().prompt("tool");
  chat.replaces_eos = false;
  table.add("cpm4");

  chat = granite().turns();
  chat.replaces_eos = false;
  table.add("granite3");
  chat.observation = granite().prompt("tool");  // LLaMA-Factory's lacks the header's <|end_of_role|>.
  chat.default_system = "You are Granite, developed by IBM. You are a helpful AI assistant.";
  table.add("granite4");
  chat = {.prefix = {eos()},
          .user = {"<|user|>\n{x}<|assistant|>\n"},
          .answer_header = "<|assistant|>\n",
          .assistant = {"{x}", eos()},
          .signature = "<|assistant|>"};
  table.add("olmo");
  chat = ernie();
  chat.assistant = {"{x}<|end_of_sentence|>"};
  table.add("ernie_nothink");
  chat = harmony();
  chat.system = {"<|start|>system<|message|>{x}<|end|>"};
  chat.default_system = kChatGpt;
  chat.thinking = Thinking::kHybrid;
  chat.efficient_eos = true;
  table.add("gpt_oss");
  table.add("gpt");

  chat = deepseek();
  chat.prefix = {bos()};
  chat.assistant = {"{x}", eos()};
  table.add("deepseek3");
  chat.thinking = Thinking::kHybrid;
  table.add("deepseekr1");

  chat = {.system = {"<<SYS>>\n{x}\n<</SYS>>\n\n"},
          .user = {bos(), "[INST] {x} [/INST]"},
          .assistant = {"{x}", eos()},
          .system_place = SystemPlace::kFirstPrompt,
          .signature = "[INST]"};
  table.add("llama2");
  chat.default_system = "You are a helpful assistant. 你是一个乐于助人的助手。";
  table.add("llama2_zh");
  chat.default_system = "";
  chat.prefix = {bos()};
  chat.system = {"{x}\n\n"};
  chat.tool_style = ToolStyle::kMistral;
  chat.user = {"[INST]{x}[/INST]"};
  chat.observation = {R"([TOOL_RESULTS]{"content": {x}}[/TOOL_RESULTS])"};
  chat.call = {"[TOOL_CALLS]{x}", eos()};
  chat.before_calls = "[TOOL_CALLS]";
  table.add("ministral");
  table.add("ministral3");
  const ChatTemplate ministral = chat;
  chat.system = {"[SYSTEM_PROMPT]{x}[/SYSTEM_PROMPT]"};
  chat.system_place = SystemPlace::kOwnTurn;
  table.add("mistral_small");
  chat = ministral;
  chat.user = {"[INST] {x}[/INST]"};
  chat.observation = {R"([TOOL_RESULTS] {"content": {x}}[/TOOL_RESULTS])"};
  chat.assistant = {" {x}", eos()};
  chat.call = {"[TOOL_CALLS] {x}", eos()};
  chat.before_calls = "[TOOL_CALLS] ";
  table.add("mistral");

  chat = llama3().turns();
  chat.prefix = {bos()};
  chat.observation = llama3().prompt("ipython");
  chat.tool_style = ToolStyle::kLlama3;
  chat.stops.emplace_back("<|eom_id|>");
  table.add("llama3");

  chat = gemma().turns();
  chat.prefix = {bos()};
  chat.system = {"{x}\n\n"};
  chat.system_place = SystemPlace::kFirstPrompt;
  chat.observation = gemma().prompt("tool");
  table.add("gemma");
  table.add("gemma3");
  chat.replaces_eos = false;
  chat.efficient_eos = true;
  table.add("gemma2");

  chat = phi3().turns();
  table.add("phi");
  chat = phi4().turns();
  table.add("phi4");
  chat = phi4_mini().turns();
  chat.tool_style = ToolStyle::kPhi4Mini;
  table.add("phi4_mini");

  chat = chatglm6b();
  table.add("chatglm6b");
  chat = {.prefix = {token("[gMASK]"), token("sop")},
          .user = {"[Round {round0}]\n\n问：{x}\n\n答："},
          .answer_header = "答：",
          .markers = {"[gMASK]", "sop"},
          .signature = "[Round",
          .efficient_eos = true};
  table.add("chatglm2");
  chat.system = {token("<|system|>"), "\n", "{x}"};
  chat.user = {token("<|user|>"), "\n", "{x}", token("<|assistant|>")};
  chat.observation = {token("<|observation|>"), "\n", "{x}", token("<|assistant|>")};
  chat.answer_header = "<|assistant|>";
  chat.assistant = {"\n", "{x}"};
  chat.call = {"{x}"};
  chat.before_calls = "<|assistant|>";
  chat.tool_style = ToolStyle::kGlm;
  chat.markers = {"[gMASK]", "sop", "<|user|>", "<|assistant|>"};
  chat.signature = "[gMASK]sop";
  chat.stops = {"<|user|>", "<|observation|>"};
  table.add("chatglm3");
  chat.prefix = {"[gMASK]<sop>"};
  chat.system = {"<|system|>\n{x}"};
  chat.user = {"<|user|>\n{x}<|assistant|>"};
  chat.observation = {"<|observation|>\n{x}<|assistant|>"};
  chat.assistant = {"\n{x}"};
  chat.markers = {"[gMASK]", "<sop>", "<|user|>", "<|assistant|>"};
  chat.signature = "[gMASK]<sop>";
  table.add("glm4");
  chat.thinking = Thinking::kHybrid;
  table.add("glmz1");
  chat.tool_style = ToolStyle::kGlm45;
  chat.before_calls = "";
  table.add("glm4_moe");
  chat.thought = {"<think>", "</think>", "</think>"};
  table.add("glm4_7");
  add_llama_factory_relatives(table);
  return table.take();
}

void add_swift_relatives(Table& table) {
  ChatTemplate& chat = table.chat;
  chat = {.prefix = {bos()},
          .system = {"{x}\n\n"},
          .user = {"User: {x}\n\nAssistant:"},
          .answer_header = "Assistant:",
          .tool_style = ToolStyle::kNone,
          .signature = "User: ",
          .separator = {eos()},
          .suffix = {eos()}};
  table.add("deepseek");
  chat = {.user = {"### Instruction:\n{x}\n### Response:\n"},
          .answer_header = "### Response:\n",
          .default_system = coder_system("Deepseek Coder model, developed by Deepseek Company", "\n"),
          .tool_style = ToolStyle::kNone,
          .markers = {"<|EOT|>"},
          .signature = "### Instruction:",
          .stops = {"<|EOT|>"},
          .separator = {"\n<|EOT|>\n"},
          .suffix = {"\n<|EOT|>"}};
  table.add("deepseek_coder");
  chat = {.system = {"<|system|>\n{x}</s>\n"},
          .user = {"<|user|>\n{x}</s>\n<|assistant|>\n"},
          .answer_header = "<|assistant|>\n",
          .tool_style = ToolStyle::kNone,
          .markers = {"</s>"},
          .signature = "<|assistant|>",
          .stops = {"</s>"},
          .separator = {"</s>\n"},
          .suffix = {"</s>"}};
  table.add("zephyr");
  chat = {.prefix = {"<s>"},
          .user = {"<用户>{x}<AI>"},
          .answer_header = "<AI>",
          .tool_style = ToolStyle::kNone,
          .markers = {"<s>", "</s>"},
          .signature = "<AI>",
          .stops = {"</s>"},
          .suffix = {"</s>"}};
  table.add("minicpm");
}

std::vector<ChatTemplate> swift_templates() {
  Table table;
  ChatTemplate& chat = table.chat;
  chat = {.system_place = SystemPlace::kNowhere,
          .tool_style = ToolStyle::kNone,
          .suffix = {eos()},
          .uses_framing = true,
          .last_turn_only = true};
  table.add("dummy");
  chat = {.system = {"{x}\n\n"},
          .user = {"### Human:\n{x}\n\n### Assistant:\n"},
          .answer_header = "### Assistant:\n",
          .default_system = kHelpful,
          .tool_style = ToolStyle::kNone,
          .signature = "### Human:",
          .separator = {"\n\n"},
          .suffix = {eos()},
          .uses_framing = true};
  table.add("default");
  chat = {.system = {"{x} "},
          .system_place = SystemPlace::kFirstPrompt,
          .tool_style = ToolStyle::kNone,
          .markers = {"<|endoftext|>"},
          .stops = {"<|endoftext|>"},
          .suffix = {"<|endoftext|>"},
          .answers_itself = true};
  table.add("qwen3_emb");

  chat = chatml().joined();
  chat.suffix = chat.separator;
  chat.uses_framing = true;
  table.add("chatml");
  chat.default_system = kHelpful;
  table.add("yi_coder");
  chat.default_system = "";
  chat.uses_framing = false;
  chat.stops.emplace_back("<|endoftext|>");
  table.add("qwen3_coder");  // Its tools have a format that only the model's own template writes.
  chat.observation = chatml().tool_response();
  chat.tool_style = ToolStyle::kHermes;
  chat.default_system = kHelpful;
  table.add("qwen");
  table.add("qwen2_vl");
  table.add("qwen2_5_vl");
  chat.default_system = kQwenSystem;
  table.add("qwen2_5");
  chat.default_system = "Please reason step by step, and put your final answer within \\boxed{}.";
  table.add("qwen2_5_math");
  chat.default_system = std::string(kQwqSystem) + "You should think step-by-step.";
  table.add("qwq_preview");
  chat.default_system =
      std::string(kQwqSystem) + "Answer in the language of the question. You should think step-by-step.";
  table.add("qvq");
  chat.default_system = kMimoSystem;
  table.add("mimo_vl");
  chat.default_system = "";
  table.add("qwen3_nothinking");
  table.add("qwen3_vl");
  chat.thinking = Thinking::kAlways;
  chat.open_answer = chat.thought.open;
  table.add("qwen3_thinking");
  table.add("qwq");
  chat.thinking = Thinking::kHybrid;
  chat.open_answer = chat.thought.empty;
  table.add("qwen3");
  chat.tool_style = ToolStyle::kSwiftQwen35;
  chat.before_calls = "\n\n";
  chat.trims_messages = true;
  table.add("qwen3_5");
  chat.keeps_thoughts = true;
  table.add("qwen3_8");

  chat = ernie();
  chat.tool_style = ToolStyle::kNone;
  chat.separator = {"<|end_of_sentence|>"};
  chat.suffix = {"</s>"};
  chat.stops = {"</s>"};
  table.add("ernie");
  chat = harmony();
  chat.prefix = {std::string("<|start|>system<|message|>") + kChatGpt +
                 "\nKnowledge cutoff: 2024-06\nCurrent date: {iso_date}\n\nReasoning: medium\n\n# Valid channels: "
                 "analysis, commentary, final. Channel must be included for every message.<|end|>"};
  chat.system = {"<|start|>developer<|message|># Instructions\n\n{x}<|end|>"};
  chat.tool_style = ToolStyle::kNone;
  chat.separator = {"<|end|>"};
  chat.suffix = {"<|return|>"};
  chat.stops = {"<|return|>"};
  chat.whole_system_start = "<|start|>";
  chat.channel_mark = "<|channel|>";
  chat.default_channel = "<|channel|>final<|message|>";
  table.add("gpt_oss");

  chat = deepseek();
  chat.prefix = {"<｜begin▁of▁sentence｜>"};
  chat.separator = chat.suffix = {"<｜end▁of▁sentence｜>"};
  chat.stops = {"<｜end▁of▁sentence｜>"};
  chat.tool_style = ToolStyle::kNone;
  table.add("deepseek_v2_5");
  chat.thinking = Thinking::kAlways;
  chat.open_answer = chat.thought.open;
  table.add("deepseek_r1");

  chat = {.prefix = {"<s>[INST] "},
          .system = {"<<SYS>>\n{x}\n<</SYS>>\n\n"},
          .user = {"{x} [/INST]"},
          .default_system = kLlama2System,
          .tool_style = ToolStyle::kNone,
          .markers = {"<s>", "</s>"},
          .signature = "[INST]",
          .stops = {"</s>"},
          .separator = {"</s><s>[INST] "},
          .suffix = {"</s>"}};
  table.add("llama");
  chat.system = {"{x}\n\n"};
  chat.system_place = SystemPlace::kLastPrompt;
  chat.default_system = "";
  chat.user = {"{x}[/INST]"};
  chat.separator = {"</s>[INST] "};
  table.add("mistral_nemo");
  chat.prefix = {"<s>"};
  chat.system = {"[SYSTEM_PROMPT]{x}[/SYSTEM_PROMPT]"};
  chat.system_place = SystemPlace::kOwnTurn;
  chat.default_system = expand(kMistralSmallSystem, "");
  chat.user = {"[INST]{x}[/INST]"};
  chat.separator = {"</s>"};
  table.add("mistral_2501");
  table.add("mistral_2503");
  chat.default_system = "";
  chat.reads_system_file = true;
  table.add("mistral_2506");
  chat.observation = {R"([INST][TOOL_RESULTS]{"content": {x}}[/TOOL_RESULTS][/INST])"};
  chat.between_results = "}[/TOOL_RESULTS]\n[TOOL_RESULTS]{\"content\": ";
  chat.quotes_results = true;
  chat.before_calls = "";
  chat.tool_style = ToolStyle::kSwiftMistral;
  table.add("mistral_2512");
  table.add("mistral_2512_thinking");

  chat = llama3().joined();
  chat.prefix = {"<|begin_of_text|>"};
  chat.observation = llama3().prompt("tool");
  chat.between_results = "<|eot_id|><|start_header_id|>tool<|end_header_id|>\n\n";
  chat.tool_style = ToolStyle::kSwiftLlama3;
  table.add("llama3");
  chat.system = {llama3().message("system", "Cutting Knowledge Date: December 2023\nToday Date: {date}\n\n{x}")};
  chat.system_place = SystemPlace::kOwnTurnAlways;
  table.add("llama3_2");

  chat = gemma().joined();
  chat.prefix = {"<bos>"};
  table.add("gemma");
  chat.system = {"{x}\n\n"};
  chat.system_place = SystemPlace::kFirstPrompt;
  chat.trims_answers = true;
  table.add("gemma3_text");
  table.add("gemma3_vision");

  chat = phi3().joined();
  chat.uses_framing = true;
  table.add("phi3");
  chat = phi4().joined();
  chat.uses_framing = true;
  table.add("phi4");

  chat = {.user = {"[Round {round1}]\n\n问：{x}\n\n答："},
          .answer_header = "答：",
          .tool_style = ToolStyle::kNone,
          .signature = "[Round",
          .separator = {"\n\n"},
          .suffix = {eos()},
          .uses_framing = true};
  table.add("chatglm2");
  chat = {.system = {"<|system|>\n{x}"},
          .user = {"<|user|>\n{x}<|assistant|>\n"},
          .observation = {"\n{x}<|assistant|>\n"},
          .answer_header = "<|assistant|>\n",
          .before_calls = "<|assistant|>",
          .between_results = "<|observation|>\n",
          .tool_style = ToolStyle::kSwiftChatGlm,
          .markers = {"<|user|>", "<|assistant|>"},
          .signature = "[gMASK]",
          .stops = {"<|user|>", "<|observation|>", "<|endoftext|>"},
          .suffix = {"<|user|>"},
          .uses_framing = true,
          .trims_answer_header = true};
  table.add("chatglm4");
  chat.prefix = {"[gMASK]<sop>"};
  chat.tool_style = ToolStyle::kSwiftGlm;
  table.add("glm4");
  chat.observation = {"\n<tool_response>\n{x}\n</tool_response><|assistant|>\n"};
  chat.between_results = ChatTemplate().between_results;
  chat.before_calls = "\n";
  chat.tool_style = ToolStyle::kSwiftGlm45;
  chat.thinking = Thinking::kHybrid;
  chat.thought = {"<think>", "</think>\n", "<think></think>\n", "<think></think>\n"};
  chat.open_answer = "<think></think>";
  chat.trims_answer_header = false;
  chat.trims_before_calls = true;
  table.add("glm4_5");
  chat.system = {"<|system|>{x}"};
  chat.user = {"<|user|>{x}<|assistant|>"};
  chat.observation = {"<tool_response>{x}</tool_response><|assistant|>"};
  chat.answer_header = "<|assistant|>";
  chat.between_results = "</tool_response><tool_response>";
  chat.before_calls = "";
  chat.tool_style = ToolStyle::kSwiftGlm47;
  chat.thought = {"<think>", "</think>", "</think>", "</think>"};
  chat.open_answer = "</think>";
  chat.trims_before_calls = false;
  table.add("glm4_7");
  add_swift_relatives(table);

  std::vector<ChatTemplate> entries = table.take();
  for (ChatTemplate& entry : entries) entry.assembly = Assembly::kJoined;
  entries.push_back(chatglm6b());
  return entries;
}

}  // namespace

const std::vector<ChatTemplate>& known_templates(const DataRules& rules) {
  static const std::vector<ChatTemplate> llama_factory = llama_factory_templates();
  static const std::vector<ChatTemplate> swift = swift_templates();
  return rules.templates == TemplateNames::kSwift ? swift : llama_factory;
}

}  // namespace shardfit
