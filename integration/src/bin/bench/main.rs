//! The benchmarks. `integration/bench [section…]` prints each section as a Markdown table.

mod chart;
mod contender;
mod endpoints;
mod floor;
mod holding;
mod http;
mod jobs;
mod page;
mod peers;
mod replicas;
mod runner;
mod sample;
mod wide;
mod workload;

use std::process::ExitCode;

const SECTIONS: [&str; 13] = [
    "replicas",
    "handover",
    "cluster",
    "page",
    "peers",
    "kinds",
    "permits",
    "http",
    "holding",
    "wide",
    "payloads",
    "jobs",
    "topologies",
];

#[tokio::main]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [mode, job] = &arguments[..]
        && mode == "--worker"
    {
        let sample = contender::work(serde_json::from_str(job).expect("a job")).await;
        println!(
            "{}",
            serde_json::to_string(&sample).expect("a sample is JSON")
        );
        return ExitCode::SUCCESS;
    }
    if let Some(unknown) = arguments
        .iter()
        .find(|name| !SECTIONS.contains(&name.as_str()))
    {
        eprintln!(
            "there is no section {unknown:?}; the sections are {}",
            SECTIONS.join(", ")
        );
        return ExitCode::FAILURE;
    }
    let chosen =
        |section: &str| arguments.is_empty() || arguments.iter().any(|name| name == section);
    // First, while this process's memory is still untouched.
    if chosen("holding") {
        holding::run().await;
    }
    if chosen("replicas") {
        replicas::handlers().await;
    }
    if chosen("handover") {
        replicas::idle_time().await;
        replicas::readers_behind_writers().await;
    }
    if chosen("peers") {
        chart::draw(&peers::plain().await);
    }
    if chosen("kinds") {
        peers::kinds().await;
    }
    if chosen("permits") {
        peers::permits().await;
    }
    if chosen("http") {
        http::run().await;
    }
    if chosen("wide") {
        wide::features().await;
    }
    if chosen("payloads") {
        wide::payloads().await;
    }
    if chosen("jobs") {
        jobs::run().await;
    }
    if chosen("page") {
        page::run().await;
    }
    if chosen("cluster") {
        peers::cluster().await;
    }
    if chosen("topologies") {
        wide::topologies().await;
    }
    ExitCode::SUCCESS
}
