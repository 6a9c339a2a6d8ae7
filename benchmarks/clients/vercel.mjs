// Vercel's AI SDK by its default calls. It takes the address from OPENAI_BASE_URL.
import assert from "node:assert/strict";
import { openai } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const model = openai("llm");
const output = Output.object({ schema: z.object({ borrower: z.string(), item: z.string(), days: z.int() }) });
const prompt = "Record this loan: Ada borrowed the kayak for 12 days.";
const loan = { borrower: "Ada", item: "kayak", days: 12 };

const checks = {
  "typed answer": async () => assert.deepEqual((await generateText({ model, output, prompt })).output, loan),
  "typed stream": async () => assert.deepEqual(await streamText({ model, output, prompt }).output, loan),
  "tool call": async () => {
    const cities = [];
    const get_weather = tool({
      description: "Get the current weather in a city.",
      inputSchema: z.object({ city: z.string() }),
      execute: ({ city }) => (cities.push(city), "17 degrees and foggy"),
    });
    const question = { prompt: "What is the weather in Bergen?", tools: { get_weather }, stopWhen: stepCountIs(4) };
    const { text } = await generateText({ model, ...question });
    assert.equal(cities[0], "Bergen");
    assert.match(text, /17/);
  },
};

for (const [name, check] of Object.entries(checks)) {
  try {
    await check();
    console.log(`ok      vercel ${name}`);
  } catch (error) {
    console.log(`FAILED  vercel ${name}: ${error}`);
    process.exitCode = 1;
  }
}
