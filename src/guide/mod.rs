//! The manual. It has no code, and exists only in the documentation.
//!
//! Read [`concepts`] and [`locks`] first, and then the page for what you need.

/// Makes a module of each page in `docs/`.
///
/// A page's links to other pages are references. `links.md` defines them for rustdoc, and it comes
/// first so that it overrides the page's own definitions, which lead to files.
macro_rules! pages {
    ($($page:ident: $summary:literal,)*) => {$(
        #[doc = concat!(
            $summary,
            "\n\n",
            include_str!("links.md"),
            "\n",
            include_str!(concat!("../../docs/", stringify!($page), ".md")),
        )]
        // Each page gets all the definitions, the one for its own name included.
        #[allow(rustdoc::redundant_explicit_links)]
        pub mod $page {}
    )*};
}

pages! {
    concepts: "Leases, fencing tokens and re-entry, and when the database is the better tool.",
    locks: "Layers, the extractor, locks in jobs, settings and responses.",
    names: "Naming a lock from the path, a header, the query, the body or a tenant.",
    kinds: "Fair, read and write locks, and re-entry across services.",
    permits: "At most N callers at once.",
    jobs: "Running work once, on a schedule, or on one leader.",
    idempotency: "`Idempotency-Key`, replays, and what is recorded.",
    webhooks: "The presets for senders, and how to describe any other.",
    grpc: "Locks and idempotency under tonic.",
    recipes: "Tenants, error types, the order of layers, SQL, slow webhooks, tests, OpenAPI and Kubernetes.",
    guarantees: "What is promised, and where the promises end.",
    deployments: "Addresses, connections, credentials, TLS and the ACL.",
    hosts: "The address and the setting to change for each hosted Redis.",
    failover: "How a lock keeps one holder when Redis fails over.",
    operations: "The admin page, metrics, logs, readiness and shutdown.",
    redisson: "The same calls as in Redisson, and sharing locks with Java.",
}
